// The chip's matmul, bit for bit, on NVIDIA's tensor cores. tensor_step.h has the method.
//
// A team takes 16 ROW_TILES rows of a panel.
#include "tensor_step.h"
#include "weights.h"

// By how many binades the kept top of W may exceed the true one before the task starts again with that.
constexpr int kSlack = 4;

// Four tiles of 8 columns cover the panel. Column n of tile c is the panel's 4 n + c, so that one word of W serves all.
typedef Register<4 * ROW_TILES, 4> Sums;

// A lane's share of a group of a whole tile: two rows, and a column of each tile of 8.
struct WeightGroup {
  u32 first, second, third, fourth;

  INLINE void read(const Byte* rows, int w_top) {
    const auto word = [&](int index) { return load<u32>(rows + lane() % 4 * 2 * kWBytes + 4 * index); };
    const int n = lane() / 4;
    if (W_FORMAT == BF16) {
      first = word(2 * n), second = word(16 + 2 * n), third = word(2 * n + 1), fourth = word(17 + 2 * n);
      return;
    }
    // The integers of each row, and in `third` their units.
    first = word(n % kRowWords);
    second = bytes(word(kRowWords + n % kRowWords), word(kRowWords + 1 + n % kRowWords), 0x5432);
    if (W_FORMAT == BF4) first >>= n / 4 * 4, second >>= n / 4 * 4;
    const u32 exponents = bytes(word(kRowWords), word(2 * kRowWords), 0x0600 + 0x0101 * (n / 4)) & both(0xFF);
    third = add_or_zero2(exponents, both(kTop + 1 - places_of(W_FORMAT) - w_top)) << 7;
  }

  INLINE u32 doubled(int column, int w_top) const {
    if (W_FORMAT == BF16) {
      const u32 w = bytes(column < 2 ? first : third, column < 2 ? second : fourth, column % 2 ? 0x7632 : 0x5410);
      return doubled_pair(w, w_top);
    }
    // In the significand of 128, the other bits less the sign bit give the integer.
    const u32 q = bytes(first, second, 0x0400 + 0x0101 * column), sign = both(W_FORMAT == BF8 ? 128 : 8);
    const u32 whole = fma2(and_or(q, sign, both(0x4300)), both(0xBF80), and_or(q, sign - both(1), both(0x4300)));
    return fma2(whole, third, 0);
  }
};

// For weights that are read one by one.
INLINE Parts parts_of(float x, float y, int w_top) {
  const float scale = power_of_two(kTop + 1 - w_top);
  const auto high = [&](float w) { return as_float(as_bits(w * scale) & 0xFFF80000); };
  return {pair_of(high(x), high(y)), pair_of((x * scale - high(x)) * -16, (y * scale - high(y)) * -16)};
}

// Adds these tiles to a register. It waits in shared memory, so that the loop over columns can stay rolled.
INLINE void multiply_block(const Problem& p, Sums& sums, Offset row_tile, Weights w, int w_top, int tile, int end,
                           const u32 (&identities)[16], Extremes& of_w) {
  const int minus_one_unit = minus_one_unit_of(p);
  for (w.next(tile); tile < end; ++tile, w.next()) {
    u32 a[ROW_TILES][kFragmentWords];
    WeightGroup groups[4];
    w.prefetch_ahead(p.block_tiles);
    if (W_LAYOUT == WHOLE_TILES) {
      w.measure(of_w);
      UNROLL for (int g = 0; g < 4; ++g) groups[g].read(w.tile + 8 * g * kWBytes, w_top);
    }
    UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int i = 0; i < kFragmentWords; i += 2) {
      const uint2 two = load<uint2>(fragments_of(p, row_tile + r, tile) + fragment_word(lane(), i));
      a[r][i] = two.x, a[r][i + 1] = two.y;
    }
    ROLLED for (int column = 0; column < 4; ++column) {
      Parts parts[4];
      UNROLL for (int g = 0; g < 4; ++g) {
        if (W_LAYOUT == WHOLE_TILES) {
          parts[g] = parts_of_doubled(groups[g].doubled(column, w_top));
        } else {
          const int k = 8 * g + lane() % 4 * 2, n = lane() / 4 * 4 + column;
          const float x = w.at(k, n), y = w.at(k + 1, n);
          of_w.take(pair_of(x, y)), parts[g] = parts_of(x, y, w_top);
        }
      }
      Held held;
      UNROLL for (int r = 0; r < ROW_TILES; ++r) held[r] = sums.own(column * ROW_TILES + r);
      multiply(held, a, parts, identities, minus_one_unit);
      UNROLL for (int r = 0; r < ROW_TILES; ++r) sums.own(column * ROW_TILES + r) = held[r];
    }
  }
}

// A lane owns 8 neighbouring columns of every eighth row. Calls `visit(row in the band, first column, values)`.
template <class Visit>
INLINE void each_run(Sums& sums, Visit visit) {
  ROLLED for (int run = 0; run < 2 * ROW_TILES; ++run) {
    const auto place = [&](int i) -> float& {
      return sums.own(i % 4 * ROW_TILES + run / 2).values[run % 2 * 2 + i / 4];
    };
    float values[8];
    UNROLL for (int i = 0; i < 8; ++i) values[i] = place(i);
    visit(8 * run + lane() / 4, lane() % 4 * 8, values);
    UNROLL for (int i = 0; i < 8; ++i) place(i) = values[i];
  }
}

// The largest exponent of the task's panel must be known before its first product. It is kept from call to call, in a
// byte for each 512 of W. That is only a hint, since W may have been written: the task checks it as it goes.
INLINE Byte& kept_top(const Problem& p, const Weights& w) { return p.w_tops[(w.tile - p.w.data) / 512]; }

INLINE int measured_top(Weights w) {
  Extremes extremes;
  for (w.next(member()); w.rows > 0; w.next(TEAM)) w.measure(extremes);
  return Weights::exponents(extremes).top;
}

// Twelve warps on a multiprocessor leave each thread 168 registers. Longer steps would spill, and get 255.
constexpr int kResidentWarps = ROW_TILES > 1 && (FP32_DEST || FIDELITY_PHASES > 2) ? 8 : 12;

KERNEL(tensor_cores, 32 * kWarps, kResidentWarps / kWarps)(const Problem p) {
  Task task;
  if (!task.find(p, bands_of(p))) return;
  SHARED Sums partials[kTeams];
  Sums& partial = partials[team_in_block()];
  const Weights w(p, task, 0);
  const Offset matrix = Offset(task.slots[1]) * p.a_batches + task.batch % p.a_batches;
  const Offset row_tile = (matrix * bands_of(p) + task.band) * ROW_TILES;
  const int first_row = task.band * 16 * ROW_TILES;
  const auto exponents_of = [&](int row) { return ((const Exponents*)p.row_exponents)[16 * row_tile + row]; };
  u32 identities[16];
  UNROLL for (int i = 0; i < 16; ++i) identities[i] = p.identity[32 * i + lane()];

  int w_top = p.knows_w ? team_max(kept_top(p, w)) - kBias : measured_top(w);
  Exponents seen;
  bool resumes;
  for (bool again = false;; again = true) {
    resumes = true;
    if (member() == 0) {
      each_run(partial, [&](int row, int column, float (&values)[8]) {
        const int scale = exponents_of(row).top + w_top - 2 * kTop;
        UNROLL for (int i = 0; i < 8; ++i) {
          const u32 sum = task.carried(p, first_row + row, column + i);
          values[i] = held_from(sum, scale), resumes &= can_resume(sum, scale, kFloor);
        }
      });
    }
    Extremes of_w;
    take_blocks(
        p, task, partial,
        [&](Sums& sums, int tile, int end) {
          multiply_block(p, sums, row_tile, w, w_top, tile, end, identities, of_w);
        },
        [&] { each_run(partial, [&](int, int, float (&values)[8]) { round_block<2>(values, p.partial_bits); }); });
    seen = Weights::exponents(of_w);
    if (again || (seen.top <= w_top && w_top <= seen.top + kSlack)) break;
    w_top = seen.top;
  }

  if (member() > 0) return;
  if (lane() == 0) kept_top(p, w) = w_top + kBias;
  const bool sound = !warp_max(!resumes) && seen.top <= w_top;
  each_run(partial, [&](int row, int column, float (&values)[8]) {
    if (first_row + row >= p.rows) return;
    const Exponents of_a = exponents_of(row);
    const bool stands = sound && in_window(of_a, {w_top, seen.bottom});
    u32 words[8];
    UNROLL for (int i = 0; i < 8; ++i) words[i] = stands ? released(values[i], of_a.top + w_top - 2 * kTop) : kStray;
    uint4* const place = (uint4*)(task.sums(p, first_row + row) + column);
    place[0] = {words[0], words[1], words[2], words[3]}, place[1] = {words[4], words[5], words[6], words[7]};
  });
}
