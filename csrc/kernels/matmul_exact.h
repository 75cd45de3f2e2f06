// The matrix unit's arithmetic for ordinary exponents, in float32 with one FMA per product.
//
// A sum that starts at 1.5 * 2^(x + 13) has 2^(x - 10) as its last place, so every addition rounds onto that grid.
// Such a start is an *anchor*. A group of 8 products has one, for its largest exponent T. So has a *step*, which adds
// two groups to the register, for the largest exponent S of the three. docs/numerics.md has the outline.
#pragma once

#include "matmul_operands.h"

namespace meshtwin {
namespace {

// Places after the point: float32 and the 32-bit register have 23, and the chip rounds a product to 10.
constexpr int kFloatPlaces = 23, kProductPlaces = 10;

// Added to a float's bits, this multiplies it by 2^n.
constexpr uint32_t binades(int n) { return uint32_t(n) << kFloatPlaces; }

// A power of two's bits, taken from these, give its reciprocal: the biased exponents of the two add up to 2 * kBias.
constexpr uint32_t kReciprocal = binades(2 * kBias);

// An anchor's exponent leads by 13, so that its last place is a product's. Its significand is 1.5, the middle of the
// binade, which a sum of either sign cannot leave: 8 products come to less than 2^(T + 5).
constexpr uint32_t kAnchorLead = binades(kFloatPlaces - kProductPlaces), kHalfSignificand = binades(1) / 2;

// In units of 2^(S - 10), the chip rounds a group's sum x up twice, to 2^-13 and to 1. That is floor(x + 1/2 + 2^-14).
// An FMA rounds once, to nearest, so two nudges are added first. With g the last place of x:
// - the group's anchor * 2^-26 = 3/16 g, which lifts a tie even if x is so large that float32 loses the other nudge;
// - the step's anchor * 1.5 * 2^-38 = 9/8 * 2^-14, which takes x just past a tie that it lacks 2^-14 of.
// The next x below stays short of the tie. For g from 2^-13 to 1/2 it lacks g, and the nudges are at most 3/4 g. For
// g = 2^-14 or 2^-15 it lacks 2^-14 + g, and they are at most 2^-14 + 7/16 g. With g = 1, x is whole, and with a finer
// g than all these, |x| < 0.49: neither is near a tie.
constexpr float kGroupNudge = 0x1p-26f, kStepNudge = 0x1.8p-38f;

// The chip rounds the register's old value with ties away. That value has 8 bits, so growing it by 2^-20 of itself
// moves only ties; and float32's 24 bits keep the growth where the multiply-add is not fused.
constexpr float kRegisterNudge = 1 + 0x1p-20f;

// The float before 1/2. Adding it to a magnitude and truncating rounds ties away. With 1/2 itself, the addition would
// round up this very float, and every odd integer from 2^23.
constexpr float kJustUnderHalf = 0x1.fffffep-2f;

struct ExactPlan {
  int phases;
  bool a_has_low, w_has_low;
  int32_t minus_one_unit;
};

// Byte `group` of `tops` is the anchor's biased exponent, and moves to a float's. Only the last byte starts above that.
INLINE F group_anchor(U tops, int group) {
  const int byte_at = 8 * group;
  const U moved = group < kGroups - 1 ? tops << (kFloatPlaces - byte_at) : tops >> (8 * (kGroups - 1) - kFloatPlaces);
  return F((moved & kExponent) | kHalfSignificand);
}

// Floats that are positive compare as their bits do, and integer units have time to spare.
INLINE F larger(F a, F b) { return F(max(I(a), I(b))); }

// A patch is `Rows` rows by `Vectors` vectors, so many that their sums fill the vector registers.
template <int Rows, int Vectors>
using Patch = F[Rows][Vectors];

// Each line of work runs over a whole patch before the next begins, so that no instruction waits for the one before.
#define EACH UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v)
#define ALL(x, value) EACH x[r][v] = value, keep(x[r][v])

template <int Rows, int Vectors>
INLINE void find_anchors(const uint32_t (*distances)[kGroup], const U* exponents, Patch<Rows, Vectors>* anchors) {
  Bytes tops[Rows][Vectors];
  EACH tops[r][v] = Bytes{} + uint8_t{kFloor};
  UNROLL for (int j = 0; j < kGroup; ++j) {
    ALL(tops, max(tops[r][v], saturating_sub(Bytes(exponents[j * kVectors + v]), Bytes(splat(distances[r][j])))));
  }
  EACH UNROLL for (int g = 0; g < kGroups; ++g) anchors[g][r][v] = group_anchor(U(tops[r][v]), g);
}

// The sums of one group's rounded products. For the 16-bit register, they carry kGroupNudge.
template <int Rows, int Vectors, bool Wide>
INLINE void sum_group(const float* a, const F* w, const Patch<Rows, Vectors>& anchors, Patch<Rows, Vectors>& result) {
  Patch<Rows, Vectors> sums;
  EACH sums[r][v] = anchors[r][v];
  UNROLL for (int k = 0; k < kGroup; ++k) ALL(sums, fma(splat(a[r * kTile + k]), w[k * kVectors + v], sums[r][v]));
  asm volatile("" ::: "memory");  // or the anchors would be held in registers, which have no room for them
  EACH result[r][v] =
      Wide ? sums[r][v] - anchors[r][v] : fma(anchors[r][v], splat(kGroupNudge), sums[r][v] - anchors[r][v]);
}

// Two groups' sums, which are 2^offset times too large, as are their anchors.
struct Step {
  const F *sums[2], *anchors[2];
  int offset;
  int32_t minus_one_unit;
};

template <int Rows, int Vectors>
INLINE void step_narrow(U* d, const Step& step) {
  const U lower = splat(binades(step.offset));
  const F scale = F(U(splat(1.0f)) - lower), nudge = F(U(splat(kStepNudge)) + lower);
  Patch<Rows, Vectors> anchor, total;
  ALL(anchor, F(U(larger(step.anchors[0][r * Vectors + v], step.anchors[1][r * Vectors + v])) - lower));
  ALL(anchor, larger(anchor[r][v], F((d[r * kVectors + v] & kExponent) + (kAnchorLead | kHalfSignificand))));
  ALL(total, fma(F(d[r * kVectors + v]), splat(kRegisterNudge), anchor[r][v]));
  UNROLL for (const F* sums : step.sums) {
    ALL(total, fma(fma(anchor[r][v], nudge, sums[r * Vectors + v]), scale, total[r][v]));
  }
  EACH d[r * kVectors + v] = round_away<8>(U(total[r][v] - anchor[r][v]));
}

// The sum needs more than 24 bits, so it is taken in integers, which count units of 2^(S - 23) = 1 / per_unit.
template <int Rows, int Vectors>
INLINE void step_wide(U* d, const Step& step) {
  const U lower = splat(binades(step.offset));
  Patch<Rows, Vectors> per_unit;
  I units[Rows][Vectors];
  ALL(per_unit,
      F(U(larger(step.anchors[0][r * Vectors + v], step.anchors[1][r * Vectors + v])) - (lower + kAnchorLead)));
  ALL(per_unit, F(kReciprocal + binades(kFloatPlaces) -
                  (U(larger(per_unit[r][v], F(d[r * kVectors + v] & ~kSign))) & kExponent)));
  ALL(units, truncate(fma(F(d[r * kVectors + v]), per_unit[r][v],
                          F((d[r * kVectors + v] & kSign) | U(splat(kJustUnderHalf))))));
  UNROLL for (const F* sums : step.sums) {
    ALL(units, units[r][v] + floor_to_int(fma(sums[r * Vectors + v], F(U(per_unit[r][v]) - lower), splat(0.5f))));
  }
  ALL(units, I(to_float_away(units[r][v] == -1 ? splat(step.minus_one_unit) : units[r][v])));
  EACH d[r * kVectors + v] = U(F(units[r][v]) * F(kReciprocal - U(per_unit[r][v])));
}

template <int Rows, int Vectors>
INLINE void clear_absent(Patch<Rows, Vectors>& sums, const Patch<Rows, Vectors>& anchors, int offset) {
  EACH sums[r][v] = I(anchors[r][v]) > int32_t(binades(kFloor + 1 + offset)) ? sums[r][v] : F{};
}

template <int Rows, int Vectors>
INLINE void clear_underflows(U* d) {
  EACH d[r * kVectors + v] &= U(I(d[r * kVectors + v] & kExponent) > int32_t(binades(kLift)));
}

#undef ALL
#undef EACH

// One tile of K into a patch of the register. If both are `Lifted`, what the chip would flush has to be cleared.
template <int Rows, int Vectors, bool Wide, bool Lifted>
NOINLINE void exact_patch(const ATile& a, int row, const WTile& w, int vector, Segment* registers, ExactPlan plan) {
  constexpr int kStepRows = Rows > 1 ? Rows / 2 : 1;
  Patch<Rows, Vectors> anchors[kGroups], sums[kGroups];
  find_anchors<Rows, Vectors>(a.distances + row, w.exponents[0] + vector, anchors);
  for (int index = 0; index < plan.phases; ++index) {
    const Phase phase = kPhases[index];
    const float* left = (phase.low_a ? a.low : a.high)[row];
    const F* right = (phase.low_w ? w.low : w.high)[0] + vector;
    if ((plan.a_has_low || !phase.low_a) && (plan.w_has_low || !phase.low_w)) {
      NO_UNROLL for (int g = 0; g < kGroups; ++g) {
        sum_group<Rows, Vectors, Wide>(left + g * kGroup, right + g * kGroup * kVectors, anchors[g], sums[g]);
        if constexpr (Lifted) clear_absent<Rows, Vectors>(sums[g], anchors[g], phase.offset);
      }
    } else {
      std::memset(sums, 0, sizeof sums);
    }
    NO_UNROLL for (int g = 0; g < kGroups; g += 2) {
      NO_UNROLL for (int r = 0; r < Rows; r += kStepRows) {
        const Step step{
            {sums[g][r], sums[g + 1][r]}, {anchors[g][r], anchors[g + 1][r]}, phase.offset, plan.minus_one_unit};
        (Wide ? step_wide<kStepRows, Vectors> : step_narrow<kStepRows, Vectors>)(registers[row + r].v + vector, step);
        if constexpr (Lifted) clear_underflows<kStepRows, Vectors>(registers[row + r].v + vector);
      }
    }
  }
}

// As many rows at a time as keep their sums in the vector registers (16 in 32, or 12 in 16), and then the rest.
template <bool Wide, bool Lifted, int Rows = kRegisters == 32 ? 8 : 6>
INLINE void exact_tile(const ATile& a, int row, int rows, const WTile& w, Segment* registers, ExactPlan plan) {
  constexpr int kAcross = Rows > 2 || kVectors < 4 ? 2 : 4;
  for (; row + Rows <= rows; row += Rows) {
    for (int v = 0; v < kVectors; v += kAcross) exact_patch<Rows, kAcross, Wide, Lifted>(a, row, w, v, registers, plan);
  }
  if constexpr (Rows > 1) exact_tile<Wide, Lifted, (Rows > 4 ? 4 : Rows / 2)>(a, row, rows, w, registers, plan);
}

}  // namespace
}  // namespace meshtwin
