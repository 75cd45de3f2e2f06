// Makes A ready for tensor_cores.cu: each row is scaled, cut into its parts, and laid out as the tensor cores take it.
//
// A team takes a row. Rows that only fill a warp's last tiles become zeros.
//
// Defines, beside those of the headers: A_FORMAT.
#include "scaling.h"

// Calls `visit(k, x, y)` for this thread's share of the pairs of a row. It reads no slice that no job meets.
template <class Visit>
INLINE void each_pair(const Problem& p, int matrix, int row, Visit visit) {
  const int slice_length = 32 * p.block_tiles * p.slice_blocks;
  const Offset stored_row = Offset(matrix % p.a_batches) * p.rows + row;
  for (int k = 2 * (32 * member() + lane()); k < 32 * p.k_tiles(); k += 64 * TEAM) {
    if (!p.met[k / slice_length]) continue;
    const Byte* segment = p.a.segment(matrix / p.a_batches, k / 32, stored_row);
    const auto value = [&](int at) { return row < p.rows && at < p.k ? value_at<A_FORMAT>(segment, at % 32) : 0; };
    visit(k, value(k), value(k + 1));
  }
}

KERNEL(fragments, 32 * kWarps, 1)(const Problem p) {
  const int padded_rows = bands_of(p) * 16 * ROW_TILES, number = team_number();
  const int matrix = number / padded_rows, row = number % padded_rows;

  Extremes extremes;
  each_pair(p, matrix, row, [&](int, float x, float y) { extremes.take(pair_of(x, y)); });
  const Exponents exponents = extremes.of_team();
  if (member() == 0 && lane() == 0) {
    p.row_exponents[2 * Offset(number)] = exponents.top, p.row_exponents[2 * Offset(number) + 1] = exponents.bottom;
  }

  each_pair(p, matrix, row, [&](int k, float x, float y) {
    u32* const words = fragments_of(p, number / 16, k / 32);
    const int owner = row % 8 * 4 + k % 8 / 2, word = k % 32 / 8 * 2 + row % 16 / 8;
    cut_pair(x, y, exponents.top, [&](int part, u32 pair) { words[fragment_word(owner, 8 * part + word)] = pair; });
  });
}
