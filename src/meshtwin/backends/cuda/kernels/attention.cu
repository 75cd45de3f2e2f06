// Some rows of queries against their keys, chunk by chunk. backends/attention.py says what a task is, and
// ops/transformer/programs/attention.py defines a chunk's work, and has the names.
//
// A team takes a *band* of 16 rows of a task. Its warps share out the tiles of the scores, then the rows of the
// softmax, then the panels of the output. The running state lies where it will be left.
//
// Defines: TEAM, FIDELITY_PHASES, FP32_DEST and DENORMAL. Formats, sizes and the rest are read when it runs.
#define ROW_TILES 1
#define W_FORMAT BF16
#define A_HAS_LOW (FIDELITY_PHASES > 2)

#include "tile_product.h"

namespace of_attention {

constexpr int kNone = -1;
constexpr u32 kHidden = kSign | kExponent, kOne = 0x3F800000;
constexpr int kTableShift = FP32_DEST ? 12 : 16;

// TASK and SPAN, of backends/attention.py.
struct Listed {
  int q, q_row, k, v, mask, mask_row, table, user, head, span;
};
struct Span {
  int rows, first, end, chunk, piece, resumed, lowest, highest, limit, keys;
};

// attention.py has the same fields, in the same order.
struct Problem {
  Array states, q, k, v, mask, spans, table;
  const Listed* tasks;
  const u32 *weights, *factors, *identity;
  ATile* scratch;  // [block, panels + stretch]: Q, and then the scores of some chunks
  int* strays;     // [block, member]: see Multiplier
  int task_count, blocks, stretch, state_rows, panels, mask_panels;
  int q_format, k_format, v_format, mask_format;
  int key_rows, pages, heads, page_rows, pages_per_user;
  int accumulator_bug, decode, half_tiles, bfloat16_sums;
};

// What the warps of a team have in shared memory.
struct Shared {
  WTile w[TEAM];
  RegisterTile sums[TEAM];
  u32 fresh[TEAM][kBandRows][32];  // a panel of this chunk's output
  u32 factors[kBandRows];
};

// Floats as integers in the same order, and back.
INLINE int ordered(int x) { return x ^ int(u32(x >> 31) >> 1); }

struct Band {
  const Problem& p;
  Shared& shared;
  Multiplier& multiplier;
  const Listed& task;
  const Span& span;
  int number, first_row, rows;
  ATile* queries;

  INLINE void run() {
    begin();
    if (rows <= 0) return;
    // Tiles that are hidden from every row of the task have the weight 0, and need no work.
    const int seen_first = span.lowest >> 5, seen_end = int((last_key(span.rows - 1) >> 5) + 1);
    // Scores depend on no earlier chunk, so short chunks are scored together, to give every warp a tile.
    const int stretch = (TEAM + span.chunk - 1) / span.chunk * span.chunk;
    for (int start = span.first; start < span.end; start += stretch) {
      const int stop = min(start + stretch, span.end);
      const auto scores = [&](int tile) { return queries + p.panels + (tile - start); };
      for (int tile = max(start, seen_first) + member(); tile < min(stop, seen_end); tile += TEAM) {
        score(tile, *scores(tile));
      }
      block_sync();
      for (int first = start; first < stop; first += span.chunk) {
        const int count = min(span.chunk, stop - first), begin = min(max(seen_first - first, 0), count);
        const int end = max(min(seen_end - first, count), begin);
        take_chunk({scores(first), first, count, begin, end, span.resumed || first > span.first});
      }
    }
  }

  struct Chunk {
    ATile* tiles;
    int first, count;  // among the tiles of keys
    int begin, end;    // those of its own that some row sees
    bool rescales;
  };

  INLINE void take_chunk(const Chunk& chunk) {
    ROLLED for (int row = member(); row < rows; row += TEAM) weigh(chunk, row);
    block_sync();
    ROLLED for (int i = chunk.begin + member(); i < chunk.end; i += TEAM) prepare(chunk.tiles[i], rows);
    block_sync();
    ROLLED for (int panel = member(); panel < p.panels; panel += TEAM) mix(chunk, panel);
    block_sync();
  }

  INLINE u32& state(int panel, int row) const {
    return ((u32*)p.states.segment(number, panel, first_row + row))[lane()];
  }

  // Clears the state, and reads Q.
  INLINE void begin() {
    ROLLED for (int panel = member(); panel < p.panels + 2; panel += TEAM) {
      ROLLED for (int row = 0; row < min(kBandRows, p.state_rows - first_row); ++row) {
        state(panel, row) = panel > p.panels && row < rows ? kHidden : 0;
      }
      if (panel >= p.panels) continue;
      ROLLED for (int row = 0; row < rows; ++row) {
        const Byte* const segment = p.q.segment(task.q, panel, Offset(task.q_row) + first_row + row);
        queries[panel].values[row][lane()] = word_at(p.q_format, segment, lane());
      }
      warp_sync();
      prepare(queries[panel], rows);
    }
    block_sync();
  }

  // That holds for the scores too.
  INLINE bool float32_sums() const { return FP32_DEST && !p.decode && !p.bfloat16_sums; }

  // These two count rows from the task's first.
  INLINE Offset first_key(int row) const { return Offset(span.lowest) + (p.decode ? 0 : row); }
  INLINE Offset last_key(int row) const {
    const Offset highest = Offset(span.highest) + (p.decode ? 0 : row);
    return highest < span.limit ? highest : Offset(span.limit) - 1;
  }

  // Where a tile of keys starts in K and V. Keys that are not stored are zeros.
  struct Keys {
    int row, count;
  };

  INLINE Keys keys_of(int tile) const {
    const int page_tiles = (p.page_rows + 31) / 32, entry = tile / page_tiles;
    if (entry >= p.pages_per_user) return {};
    const int page = task.table == kNone
                         ? task.user
                         : load<int>(p.table.segment(task.table, entry / 32, task.user) + entry % 32 * 4);
    if (page < 0 || page >= p.pages) return {};
    const int row = (page * p.heads + task.head) * p.page_rows + tile % page_tiles * 32;
    return {row, max(min(min(32, p.key_rows - row), span.keys - 32 * tile), 0)};
  }

  INLINE void score(int tile, ATile& scores) {
    const Keys keys = keys_of(tile);
    multiplier.sums.clear();
    ROLLED for (int panel = 0; panel < p.panels && keys.count; ++panel) {
      const Segments from{p.k.segment(task.k, panel, keys.row), p.k.row_stride, p.k_format, keys.count};
      multiplier.add_product<true>(queries[panel], rows, from);
    }
    const Offset key = 32 * Offset(tile) + lane();
    ROLLED for (int row = 0; row < rows; ++row) {
      u32 s = multiplier.sums.rows[row][lane()];
      if (FP32_DEST && !float32_sums()) s = near(s);
      if (task.mask != kNone && tile < p.mask_panels) {
        const Byte* const segment = p.mask.segment(task.mask, tile, Offset(task.mask_row) + first_row + row);
        const u32 mask = word_at(p.mask_format, segment, lane());
        s = p.decode ? near(unit_sum(s, mask)) : FP32_DEST ? unit_sum(s, mask) : packer_sum(s, mask, false);
      }
      scores.values[row][lane()] = key < first_key(first_row + row) || key > last_key(first_row + row) ? kHidden : s;
    }
  }

  // From one row's scores to its weights, its factor, and its new maximum and sums.
  INLINE void weigh(const Chunk& chunk, int row) {
    const u32 old = state(p.panels + 1, row);
    int top = ordered(old);
    for (int i = chunk.begin; i < chunk.end; ++i) {
      top = max(top, ordered(chunk.tiles[i].values[row][lane()] & 0xFFFF0000));
    }
    const u32 maximum = ordered(warp_max(top)), below = maximum ^ kSign;
    const u32 factor = p.factors[unit_sum(old, below) >> kTableShift];
    u32 total = 0;
    ROLLED for (int i = chunk.begin; i < chunk.end; ++i) {
      u32(&values)[32] = chunk.tiles[i].values[row];
      const u32 weight = values[lane()] = p.weights[unit_sum(values[lane()], below) >> kTableShift];
      total = p.decode           ? plus_row(total, values)
              : i == chunk.begin ? weight
                                 : packer_sum(total, weight, float32_sums());
    }
    if (p.decode) total = near(total);
    u32& sums = state(p.panels, row);
    sums = chunk.rescales ? continued(sums, factor, total, true) : total;
    state(p.panels + 1, row) = maximum;
    if (lane() == 0) shared.factors[row] = factor;
  }

  // The weights times a column of ones. Lane 4 phase + g sums group g, and every lane takes all the steps.
  INLINE u32 plus_row(u32 total, const u32 (&weights)[32]) const {
    warp_sync();
    const auto weight = [&](int j) { return weights[lane() % 4 * 8 + j]; };
    const GroupSum own = group_sum<8>(weight, [](int) { return kOne; }, lane() / 4 % 4);
    const auto group = [&](int source) { return GroupSum{from_lane(own.units, source), from_lane(own.top, source)}; };
    ROLLED for (int step = 0; step < 2 * FIDELITY_PHASES; ++step) {
      // Half a tile goes through all its phases before the other half.
      const int source = p.half_tiles ? step % FIDELITY_PHASES * 4 + step / FIDELITY_PHASES * 2 : 2 * step;
      const GroupSum first = group(source);
      total = integer_step(total, first, group(source + 1), multiplier.minus_one_unit);
    }
    return total;
  }

  // One panel of the weights times the values, in pieces of so many tiles.
  INLINE void mix(const Chunk& chunk, int panel) {
    u32(&fresh)[kBandRows][32] = shared.fresh[member()];
    int piece = span.piece ? min(span.piece, chunk.count) : chunk.count;
    while (chunk.count % piece) --piece;
    ROLLED for (int start = chunk.begin, stop; start < chunk.end; start = stop) {
      stop = min(chunk.end, (start / piece + 1) * piece);
      multiplier.sums.clear();
      ROLLED for (int i = start; i < stop; ++i) {
        const Keys keys = keys_of(chunk.first + i);
        const Segments from{p.v.segment(task.v, panel, keys.row), p.v.row_stride, p.v_format, keys.count};
        if (keys.count) multiplier.add_product<false>(chunk.tiles[i], rows, from);
      }
      ROLLED for (int row = 0; row < rows; ++row) {
        const u32 sum = near(multiplier.sums.rows[row][lane()]);
        fresh[row][lane()] = start == chunk.begin ? sum : packer_sum(fresh[row][lane()], sum, false);
      }
    }
    ROLLED for (int row = 0; row < rows; ++row) {
      const u32 sum = chunk.begin < chunk.end ? fresh[row][lane()] : 0;
      u32& out = state(panel, row);
      out = chunk.rescales ? continued(out, shared.factors[row], sum, false) : sum;
    }
  }

  // After any chunk but the first.
  INLINE u32 continued(u32 old, u32 factor, u32 fresh, bool of_sums) const {
    const u32 rescaled = unit_product(old, factor);
    if (p.decode || (of_sums && p.bfloat16_sums)) return near(unit_sum(fresh, near(rescaled)));
    return of_sums && FP32_DEST ? unit_sum(fresh, rescaled) : packer_sum(fresh, near(rescaled), false);
  }
};

// Twelve warps on a multiprocessor leave each thread 168 registers.
KERNEL(attention, 32 * TEAM, 12 / TEAM)(const Problem p) {
  SHARED Shared shared;
  Multiplier multiplier{shared.w[member()], shared.sums[member()], {}, minus_one_unit_of(p), 0};
  UNROLL for (int i = 0; i < 16; ++i) multiplier.identities[i] = p.identity[32 * i + lane()];
  ATile* const scratch = p.scratch + Offset(block_number()) * (p.panels + p.stretch);
  const int bands = (p.state_rows + kBandRows - 1) / kBandRows;
  // From the last task on: in causal attention the later rows have more keys, and short tasks should come at the end.
  for (int work = p.task_count * bands - 1 - block_number(); work >= 0; work -= p.blocks) {
    const int number = work / bands, first_row = work % bands * kBandRows;
    const Listed& task = p.tasks[number];
    const Span span = *(const Span*)p.spans.segment(task.span, 0, 0);
    const int rows = min(span.rows - first_row, kBandRows);
    if (span.rows) Band{p, shared, multiplier, task, span, number, first_row, rows, scratch}.run();
  }
  if (lane() == 0) p.strays[block_number() * TEAM + member()] = multiplier.strays;
}

}  // namespace of_attention
