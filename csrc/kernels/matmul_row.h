// The matrix unit's arithmetic for ordinary exponents and one row, which uses each weight once and so unpacks no tile.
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

// One tile of weights, from its bytes to the sums of its groups.
template <Format format, int Phases, class Step>
class RowProducts {
 public:
  // For the vectors from `first` on. False if a product is too large or too small for the float kernel.
  static NOINLINE bool sum(const RowTile& a, const uint8_t* w, int64_t ahead, RowSums& out, int first) {
    Range range;
    if constexpr (kWeightsFit) {
      NO_UNROLL for (int g = 0; g < kGroups; ++g) {
        Group group;
        read(a, w, ahead, g, group, range);
        add(a, g, group, out, first, range);
      }
    } else {
      // In one loop, the two would need more registers than there are.
      Group groups[kGroups];
      NO_UNROLL for (int g = 0; g < kGroups; ++g) read(a, w, ahead, g, groups[g], range);
      NO_UNROLL for (int g = 0; g < kGroups; ++g) add(a, g, groups[g], out, first, range);
    }
    return !any(U((range.highest >= kPastHighestAnchor) | (range.below_lowest < kLowestAnchor - 1)));
  }

 private:
  static constexpr bool kWeightsFit = kVectors * kGroup <= kRegisters / 2;

  struct Group {
    F weights[kGroup][kVectors], anchors[kVectors];
  };

  // Of the anchors. One less than a zero wraps round, out of the way.
  struct Range {
    U highest{}, below_lowest = ~U{};
  };

  static INLINE void read(const RowTile& a, const uint8_t* w, int64_t ahead, int g, Group& group, Range& range) {
    const F floor = F(splat(binades(kFloor)));
    w += g * kGroup * segment_bytes(format);
    prefetch<kGroup * segment_bytes(format)>(w, ahead);
    F largest[kVectors];
    UNROLL for (F& each : largest) each = is_block(format) ? floor : F{};
    UNROLL for (int j = 0; j < kGroup; ++j) {
      const uint32_t power = a.powers[g * kGroup + j];
      UNROLL for (int i = 0; i < kVectors; ++i) {
        const F x = group.weights[j][i] = scaled_weights<format>(w + j * segment_bytes(format), i, power);
        largest[i] = larger_magnitude(largest[i], x), keep(largest[i]);
      }
    }
    UNROLL for (int i = 0; i < kVectors; ++i) {
      if (!is_block(format)) range.below_lowest = min(range.below_lowest, U(largest[i]) - 1);
      group.anchors[i] = anchor_of(U(is_block(format) ? largest[i] : larger(largest[i], floor)));
    }
  }

  static INLINE void add(const RowTile& a, int g, const Group& group, RowSums& out, int first, Range& range) {
    constexpr int kAcross = kVectors < 4 || Phases * 8 > kRegisters ? 2 : 4;
    UNROLL for (int v = 0; v < kVectors; v += kAcross) {
      const F* const anchors = group.anchors + v;
      F sums[Phases][kAcross];
      UNROLL for (auto& each : sums) UNROLL for (int i = 0; i < kAcross; ++i) each[i] = anchors[i];
      UNROLL for (int j = 0; j < kGroup; ++j) {
        UNROLL for (int i = 0; i < kAcross; ++i) {
          F whole = group.weights[j][v + i];
          keep(whole);
          const F high = high_part<format>(whole), low = whole - high;
          UNROLL for (int index = 0; index < Phases; ++index) {
            if (format == Format::BF4 && kPhases[index].low_w) continue;
            accumulate(sums[index][i], splat(a.factors[index][g * kGroup + j]), kPhases[index].low_w ? low : high);
          }
        }
      }
      if constexpr (!kWeightsFit) reload();
      UNROLL for (int i = 0; i < kAcross; ++i) {
        const int place = first + v + i;
        range.highest = max(range.highest, U(sums[0][i]));  // its anchor's exponent, unless a weight has made it NaN
        UNROLL for (int index = 0; index < Phases; ++index) {
          out.groups[index][g][place] = Step::since(anchors[i], sums[index][i], 0);
        }
        F& top = out.tops[g / 2][place];
        top = g % 2 ? Step::top_of(top, anchors[i]) : anchors[i];
      }
      reload();
    }
  }
};

// One tile of K, of so many panels, into a register for each. False, with nothing changed, as for `RowProducts`.
template <Format format, class Step>
NOINLINE bool row_tiles(const RowTile& a, const uint8_t* const* w, int panels, int64_t ahead, ExactPlan plan,
                        RowSums& sums, U* d) {
  constexpr int kAtOnce = kRegisters / 4;
  const auto sum = plan.fidelity_phases == 1   ? RowProducts<format, 1, Step>::sum
                   : plan.fidelity_phases == 2 ? RowProducts<format, 2, Step>::sum
                                               : RowProducts<format, 4, Step>::sum;
  for (int panel = 0; panel < panels; ++panel) {
    if (!sum(a, w[panel], ahead, sums, panel * kVectors)) return false;
  }
  for (int first = 0; first < panels * kVectors; first += kAtOnce) {
    Step steps[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) steps[i].held = Step::hold(d[first + i]);
    for (int number = 0; number < 2 * plan.fidelity_phases; ++number) {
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
