// The matrix unit's arithmetic for ordinary exponents and one row, which uses each weight once and so never stores it.
//
// A weight is multiplied by 2^(e(a) + 13) as it is read, which a block format does together with its own scale. Its
// exponent is then that of its product's anchor, and a's significand is left to multiply it by.
#pragma once

#include "matmul_step.h"

namespace meshtwin {
namespace {

constexpr int kRowVectors = kRowPanels * kVectors;

// The exponents that matmul_operands.h allows a product, and the anchors that they have.
constexpr int kLowestProduct = kLowestA + kLowestW - 2 * kBias, kHighestProduct = 2 * (kHighest - kBias);
constexpr uint32_t kLowestAnchor = binades(kBias + kLowestProduct + kLead);
constexpr uint32_t kPastHighestAnchor = binades(kBias + kHighestProduct + kLead + 1);

// A block's scale times 2^(e(a) + 13), at the sum of their biased exponents. Where that is too small for the float
// kernel, it is too large instead, which takes one check less. The zeros at the end are for a = 0.
template <int Bits>
struct RowScales {
  static constexpr int kZeros = 512;
  uint32_t of[kZeros + 256];
  constexpr RowScales() : of() {
    for (int sum = 0; sum < kZeros; ++sum) {
      const int power = sum - 2 * kBias - (Bits - 1);
      of[sum] =
          kLowestProduct <= power && power <= kHighestProduct ? binades(kBias + power + kLead) : kPastHighestAnchor;
    }
  }
};

// One tile of an ordinary row of A.
struct RowTile {
  float factors[4][kTile];  // by phase: a part of the significand, times 2^(offset - 13)
  uint32_t powers[kTile];   // 2^(e(a) + 13), or for weights in a block format where its scales start
};

struct RowSums {
  F groups[4][kGroups][kRowVectors], tops[2][kRowVectors];
};

NOINLINE void read_row(const ARows& a, bool for_blocks, RowTile& tile) {
  const Segment stored = load_a(a.format, a.from, a.columns);
  UNROLL for (int i = 0; i < kVectors; ++i) {
    const U x = stored.v[i], significand = (x & ~kExponent) | binades(kBias - kLead);
    const F high = F(chop<7>(significand)), low = F(significand) - high;
    UNROLL for (int index = 0; index < 4; ++index) {
      const Phase phase = kPhases[index];
      store(tile.factors[index] + i * kLanes, (phase.low_a ? low : high) * (kOutward * float(1 << phase.offset)));
    }
    const U power = x == 0 ? U{} : (x & kExponent) + binades(kLead);
    store(tile.powers + i * kLanes, !for_blocks ? power
                                    : x == 0    ? splat(uint32_t{RowScales<0>::kZeros})
                                                : U(exponent_of(x)));
  }
}

template <Format format>
INLINE F scaled_weights(const uint8_t* segment, int i, uint32_t power) {
  if constexpr (is_block(format)) {
    static constexpr RowScales<block_bits(format)> scales;
    const F scale = F(splat(scales.of[size_t{power} + load_exponent(format, segment, i)]));
    return to_float(load_integers(format, segment, i)) * scale;
  } else {
    return load_weights<format>(segment, i) * F(splat(power));
  }
}

// The sums of the groups of one tile of weights, for the vectors from `first` on. False if a product is too large or
// too small for the float kernel.
template <Format format, int Phases, class Step>
NOINLINE bool sum_row(const RowTile& a, const uint8_t* w, int64_t ahead, RowSums& out, int first) {
  constexpr int kAcross = kVectors < 4 || Phases * 8 > kRegisters ? 2 : 4;
  constexpr bool kWeightsFit = kAcross * kGroup <= kRegisters / 2;
  const F floor = F(splat(binades(kFloor)));
  U highest{}, below_lowest = ~U{};
  NO_UNROLL for (int g = 0; g < kGroups; ++g, w += kGroup * segment_bytes(format)) {
    const uint32_t* const powers = a.powers + g * kGroup;
    prefetch<kGroup * segment_bytes(format)>(w, ahead);
    UNROLL for (int v = 0; v < kVectors; v += kAcross) {
      F weights[kGroup][kAcross], anchors[kAcross], sums[Phases][kAcross];
      UNROLL for (F& each : anchors) each = is_block(format) ? floor : F{};
      UNROLL for (int j = 0; j < kGroup; ++j) {
        UNROLL for (int i = 0; i < kAcross; ++i) {
          const F x = weights[j][i] = scaled_weights<format>(w + j * segment_bytes(format), v + i, powers[j]);
          anchors[i] = larger_magnitude(anchors[i], x), keep(anchors[i]);
        }
      }
      if constexpr (!kWeightsFit) asm volatile("" : "+m"(weights));
      UNROLL for (int i = 0; i < kAcross; ++i) {
        if (!is_block(format))
          below_lowest = min(below_lowest, U(anchors[i]) - 1), anchors[i] = larger(anchors[i], floor);
        anchors[i] = anchor_of(U(anchors[i]));
        UNROLL for (int index = 0; index < Phases; ++index) sums[index][i] = anchors[i];
      }
      UNROLL for (int j = 0; j < kGroup; ++j) {
        UNROLL for (int i = 0; i < kAcross; ++i) {
          F whole = weights[j][i];
          keep(whole);
          const F high = high_part<format>(whole), low = whole - high;
          UNROLL for (int index = 0; index < Phases; ++index) {
            if (format == Format::BF4 && kPhases[index].low_w) continue;
            const F factor = splat(a.factors[index][g * kGroup + j]);
            sums[index][i] = fma(factor, kPhases[index].low_w ? low : high, sums[index][i]), keep(sums[index][i]);
          }
        }
      }
      UNROLL for (int i = 0; i < kAcross; ++i) {
        const int place = first + v + i;
        highest = max(highest, U(sums[0][i]));  // its anchor's exponent, unless a weight has made it NaN
        UNROLL for (int index = 0; index < Phases; ++index) {
          out.groups[index][g][place] = Step::since(anchors[i], sums[index][i], 0);
        }
        F& top = out.tops[g / 2][place];
        top = g % 2 ? Step::top_of(top, anchors[i]) : anchors[i];
      }
      reload();
    }
  }
  return !any(U((highest >= kPastHighestAnchor) | (below_lowest < kLowestAnchor - 1)));
}

// One tile of K, of so many panels, into a register for each. False, with nothing changed, as for `sum_row`.
template <Format format, class Step>
NOINLINE bool row_tiles(const RowTile& a, const uint8_t* const* w, int panels, int64_t ahead, ExactPlan plan,
                        RowSums& sums, U* d) {
  constexpr int kAtOnce = kRegisters / 4;
  const auto sum = plan.phases == 1   ? sum_row<format, 1, Step>
                   : plan.phases == 2 ? sum_row<format, 2, Step>
                                      : sum_row<format, 4, Step>;
  for (int panel = 0; panel < panels; ++panel) {
    if (!sum(a, w[panel], ahead, sums, panel * kVectors)) return false;
  }
  for (int first = 0; first < panels * kVectors; first += kAtOnce) {
    Step steps[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) steps[i].held = Step::hold(d[first + i]);
    for (int number = 0; number < 2 * plan.phases; ++number) {
      const F(*groups)[kRowVectors] = sums.groups[number / 2] + number % 2 * 2;
      take_steps<kAtOnce>(steps, sums.tops[number % 2] + first, groups[0] + first, groups[1] + first,
                          plan.turn(number));
    }
    UNROLL for (int i = 0; i < kAtOnce; ++i) d[first + i] = Step::release(steps[i].held);
  }
  return true;
}

}  // namespace
}  // namespace meshtwin
