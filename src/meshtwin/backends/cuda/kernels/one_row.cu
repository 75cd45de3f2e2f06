// The chip's matmul of one row, bit for bit, with a multiply-add for each product and phase.
//
// Each weight is used once, so this is the method of csrc/kernels/matmul_row.h: a weight takes on its activation's
// exponent, and the largest of a group is then that group's anchor. A team takes a row of a panel. In each tile, a lane
// first sums one group for four columns, and then takes the steps of one column.
//
// Defines, beside those of the headers: A_FORMAT.
#include "weights.h"

// The exponent of a group without products: the lowest whose last phase has a normal unit, 2^(-91 - 12 - 23).
constexpr int kFloor = -91;
// An anchor leads its group's largest product by so many binades.
constexpr int kAnchorLead = 13;

typedef Register<1, 1> Sums;

constexpr bool kInBlocks = W_LAYOUT == WHOLE_TILES && W_FORMAT != BF16;

// What the lanes of a warp hand to each other for a tile.
struct alignas(16) Exchange {
  float factors[FIDELITY_PHASES][32];  // for each phase, a part of each activation's significand
  float scales[1 + kInBlocks][32];     // what gives a row's weights, or a block's, the exponents of their anchors
  float anchors[4][32], sums[FIDELITY_PHASES][4][32];  // by group and column
};

// A lane's share of a whole tile: the eight rows of its group, in four neighbouring columns.
struct WeightGroup {
  u32 left[8], right[8];

  INLINE void read(const Byte* tile) {
    const Byte* const own = tile + (lane() / 8 * 8 * kWBytes + (kInBlocks ? lane() % kRowWords * 4 : lane() % 8 * 8));
    UNROLL for (int j = 0; j < 8; ++j) {
      const Byte* const row = own + j * kWBytes;
      if (kInBlocks) {  // every other row starts in the middle of a word
        left[j] = load<unsigned short>(row), right[j] = load<unsigned short>(row + 2);
      } else {
        const uint2 four = load<uint2>(row);
        left[j] = four.x, right[j] = four.y;
      }
    }
  }

  // A weight; or of a block, its integer, with a nibble as the top of a byte.
  INLINE float at(int j, int i) const {
    const u32 pair = (i < 2 ? left : right)[j];
    if (!kInBlocks) return as_float(pair >> i % 2 * 16 << 16);
    return byte_as_float(W_FORMAT == BF8 ? pair : pair << (~lane() & 4) & 0xF0F0, i % 2);
  }
};

// Each lane hands over what the others need of its activation, and of the same row of W.
INLINE void share_row(Exchange& exchange, float x, const Byte* tile) {
  // Products have 12 bits, so this growth only turns their ties to even into ties away.
  constexpr float kOutward = 1 + 0x1p-15f;
  const float whole = as_float(and_or(as_bits(x), ~kExponent, binades(kBias - kAnchorLead)));
  const float high = as_float(as_bits(whole) & 0xFFFE0000);
  UNROLL for (int phase = 0; phase < FIDELITY_PHASES; ++phase) {
    const float part = phase < 2 ? high : whole - high;
    if (has_products(phase)) exchange.factors[phase][lane()] = part * (kOutward * (1 << offset_of(phase)));
  }
  const float scale = as_float(as_bits(x) & kExponent) * power_of_two(kAnchorLead - (kInBlocks ? 6 : 0));
  UNROLL for (int half = 0; half <= kInBlocks; ++half) {
    const float shared = kInBlocks ? as_float(binades(Weights::block_exponents(tile) >> 8 * half & 255)) : 1;
    exchange.scales[half][lane()] = scale * shared;
  }
}

INLINE void put(float* place, const float (&four)[4]) {
  *(uint4*)place = {as_bits(four[0]), as_bits(four[1]), as_bits(four[2]), as_bits(four[3])};
}

// Leaves the anchors and the sums of a tile's groups in the exchange. `x` is this lane's activation.
INLINE void sum_groups(Exchange& exchange, float x, const Weights& w, Extremes& of_w) {
  const int group = lane() / 8, column = lane() % 8 * 4;
  WeightGroup words;
  if (W_LAYOUT == WHOLE_TILES) words.read(w.tile);
  if (kInBlocks) w.measure(of_w);
  share_row(exchange, x, w.tile);
  warp_sync();

  float weights[8][4], anchors[4], sums[FIDELITY_PHASES][4];
  UNROLL for (int j = 0; j < 8; ++j) {
    float (&row)[4] = weights[j];
    UNROLL for (int i = 0; i < 4; ++i) row[i] =
        W_LAYOUT == WHOLE_TILES ? words.at(j, i) : w.at(8 * group + j, column + i);
    if (W_LAYOUT != WHOLE_TILES) {
      of_w.take(pair_of(row[0], row[1])), of_w.take(pair_of(row[2], row[3]));
    } else if (!kInBlocks) {
      of_w.take(words.left[j]), of_w.take(words.right[j]);
    }
    UNROLL for (int i = 0; i < 4; ++i) row[i] *= exchange.scales[kInBlocks ? column / 16 : 0][8 * group + j];
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    float largest = power_of_two(kFloor + kAnchorLead);
    UNROLL for (int j = 0; j < 8; ++j) largest = fmaxf(largest, fabsf(weights[j][i]));
    anchors[i] = as_float(and_or(as_bits(largest), kExponent, 1 << 22));
    UNROLL for (int phase = 0; phase < FIDELITY_PHASES; ++phase) sums[phase][i] = anchors[i];
  }
  UNROLL for (int j = 0; j < 8; ++j) UNROLL for (int phase = 0; phase < FIDELITY_PHASES; ++phase) {
    UNROLL for (int i = 0; i < 4 * has_products(phase); ++i) {
      const float whole = weights[j][i], high = W_FORMAT == BF4 ? whole : as_float(as_bits(whole) & 0xFFF80000);
      sums[phase][i] = fmaf(exchange.factors[phase][8 * group + j], phase % 2 ? whole - high : high, sums[phase][i]);
    }
  }
  put(&exchange.anchors[group][column], anchors);
  UNROLL for (int phase = 0; phase < FIDELITY_PHASES; ++phase) {
    UNROLL for (int i = 0; i < 4; ++i) sums[phase][i] -= anchors[i];
    put(&exchange.sums[phase][group][column], sums[phase]);
  }
  warp_sync();
}

INLINE float take_steps(float held, const Exchange& exchange, int minus_one_unit) {
  UNROLL for (int step = 0; step < 2 * FIDELITY_PHASES; ++step) {
    const int g = step % 2 * 2, turn = turn_after(step);
    const float top = fmaxf(exchange.anchors[g][lane()], exchange.anchors[g + 1][lane()]);
    const float first = exchange.sums[step / 2][g][lane()], second = exchange.sums[step / 2][g + 1][lane()];
    const float anchor = step_anchor(held, top * power_of_two(kLead - kAnchorLead));
    held = FP32_DEST
               ? wide_step(held, anchor, first, second, turn, minus_one_unit)
               : narrow_step(held, anchor, fma_down(anchor, kNudge, first), fma_down(anchor, kNudge, second), turn);
  }
  return held;
}

// Nothing is scaled here, so the window is wide, and nothing need be known beforehand.
INLINE bool in_window(Exponents a, Exponents w) {
  if (min(a.bottom, w.bottom) < -100 || max(a.top, w.top) > 100) return false;
  return a.bottom + w.bottom >= lowest_product(kFloor) && a.top + w.top <= 64;
}

// Sixteen warps on a multiprocessor leave each thread 128 registers.
KERNEL(one_row, 32 * kWarps, 16 / kWarps)(const Problem p) {
  Task task;
  if (!task.find(p, p.rows)) return;
  SHARED Exchange exchanges[kWarps];
  SHARED Sums partials[kTeams];
  Exchange& exchange = exchanges[warp_in_block()];
  Sums& partial = partials[team_in_block()];
  const Byte* const a = p.a.segment(task.slots[1], 0, Offset(task.batch % p.a_batches) * p.rows + task.band);
  const int minus_one_unit = minus_one_unit_of(p);
  const u32 carried = task.carried(p, task.band, lane());

  Extremes of_a, of_w;
  if (member() == 0) partial.own(0).values[0] = held_from(carried, 0);
  const auto multiply_block = [&](Sums& sums, int tile, int end) {
    float held = sums.own(0).values[0];
    const Byte* segment = a + tile * p.a.panel_stride;
    ROLLED for (Weights w(p, task, tile); tile < end; ++tile, w.next(), segment += p.a.panel_stride) {
      const float x = W_LAYOUT == WHOLE_TILES || lane() < w.rows ? value_at<A_FORMAT>(segment, lane()) : 0;
      of_a.take(as_bits(x) >> 16), w.prefetch_ahead(p.block_tiles);
      sum_groups(exchange, x, w, of_w);
      held = take_steps(held, exchange, minus_one_unit);
    }
    sums.own(0).values[0] = held;
  };
  take_blocks(p, task, partial, multiply_block, [&] { round_block<16>(partial.own(0).values, p.partial_bits); });

  const Exponents seen_a = of_a.of_team(), seen_w = Weights::exponents(of_w);
  const bool stands = !warp_max(!can_resume(carried, 0, kFloor)) && in_window(seen_a, seen_w);
  if (member() == 0) task.sums(p, task.band)[lane()] = stands ? released(partial.own(0).values[0], 0) : kStray;
}
