// The matrix unit's arithmetic for ordinary exponents, in float32 with one FMA per product.
//
// A sum that starts at 1.5 * 2^(x + 13) has 2^(x - 10) as its last place, so every addition rounds onto that grid.
// Such a start is an *anchor*. docs/numerics.md derives the rest.
#pragma once

#include "matmul_operands.h"

namespace meshtwin {
namespace {

constexpr uint32_t kHalfSignificand = 1 << 22;

struct Phase {
  bool low_a, low_w;
  int offset;
};
constexpr Phase kPhases[4] = {{false, false, 0}, {false, true, 5}, {true, false, 7}, {true, true, 12}};

struct ExactPlan {
  int phases;
  bool a_has_low, w_has_low;
};

INLINE F group_anchor(U tops, int group) {
  const U moved = group < 3 ? tops << (23 - 8 * group) : tops >> 1;
  return F((moved & kExponent) | kHalfSignificand);
}

// Floats that are positive compare as their bits do, and integer units have time to spare.
INLINE F larger(F a, F b) { return F(max(I(a), I(b))); }

INLINE F step_narrow(F d, F sum0, F anchor0, F sum1, F anchor1) {
  const F anchor = larger(larger(anchor0, anchor1), F((U(d) & kExponent) + (13 << 23 | kHalfSignificand)));
  // A little of a sum's own last place makes its ties go up; a little of the step's does what rounding twice does.
  auto nudged = [anchor](F sum, F own) { return fma(anchor, splat(0x1.8p-38f), fma(own, splat(0x1p-26f), sum)); };
  const F total = fma(d, splat(1 + 0x1p-20f), anchor) + nudged(sum0, anchor0) + nudged(sum1, anchor1);
  return F(round_away<8>(U(total - anchor)));
}

INLINE F step_wide(F d, F sum0, F anchor0, F sum1, F anchor1) {
  const U top = U(larger(F(U(larger(anchor0, anchor1)) - (13 << 23)), F(U(d) & ~kSign))) & kExponent;
  const F per_unit = F(uint32_t((2 * kBias + 23) * (uint64_t{1} << 23)) - top);
  const F just_under_half = F((U(d) & kSign) | U(splat(0x1.fffffep-2f)));
  const I units = floor_to_int(fma(sum0, per_unit, splat(0.5f))) + floor_to_int(fma(sum1, per_unit, splat(0.5f))) +
                  truncate(fma(d, per_unit, just_under_half));
  return to_float_away(units == -1 ? splat(-(1 << 27)) : units) * F(top - (23 << 23));
}

// One tile of K into `Rows` rows and `Vectors` vectors of the register.
template <int Rows, int Vectors, bool Wide>
NOINLINE void exact_patch(const ATile& a, int row, const WTile& w, int vector, Segment* registers, ExactPlan plan) {
#define EACH UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v)
  F anchors[kGroups][Rows][Vectors];
  {
    Bytes tops[Rows][Vectors];
    EACH tops[r][v] = Bytes{} + uint8_t{kFloor};
    const uint32_t (*distances)[kGroup] = a.distances + row;
    UNROLL for (int j = 0; j < kGroup; ++j) {
      EACH {
        tops[r][v] = max(tops[r][v], saturating_sub(Bytes(w.exponents[j][vector + v]), Bytes(splat(distances[r][j]))));
        keep(tops[r][v]);
      }
    }
    UNROLL for (int g = 0; g < kGroups; ++g) EACH anchors[g][r][v] = group_anchor(U(tops[r][v]), g);
  }
  U* d = registers[row].v + vector;
  for (int index = 0; index < plan.phases; ++index) {
    const Phase phase = kPhases[index];
    const bool has_products = (plan.a_has_low || !phase.low_a) && (plan.w_has_low || !phase.low_w);
    const float* left = (phase.low_a ? a.low : a.high)[row];
    const F* right = (phase.low_w ? w.low : w.high)[0] + vector;
    if (index > 0) {
      const U lower = splat(uint32_t(phase.offset - kPhases[index - 1].offset) << 23);
      UNROLL for (int g = 0; g < kGroups; ++g) EACH anchors[g][r][v] = F(U(anchors[g][r][v]) - lower);
    }
    NO_UNROLL for (int first = 0; first < kGroups; first += 2) {
      F sums[2][Rows][Vectors];
      UNROLL for (int g = 0; g < 2; ++g) {
        F running[Rows][Vectors];
        EACH running[r][v] = anchors[first + g][r][v];
        if (has_products) {
          UNROLL for (int j = 0; j < kGroup; ++j) {
            const int k = kGroup * (first + g) + j;
            EACH running[r][v] = fma(splat(left[r * kTile + k]), right[k * kVectors + v], running[r][v]);
          }
        }
        EACH sums[g][r][v] = running[r][v] - anchors[first + g][r][v];
      }
      EACH {
        U& to = d[r * kVectors + v];
        const auto step = Wide ? step_wide : step_narrow;
        to = U(step(F(to), sums[0][r][v], anchors[first][r][v], sums[1][r][v], anchors[first + 1][r][v]));
      }
    }
  }
#undef EACH
}

#ifndef ER
#define ER 4
#define EV 2
#endif

template <bool Wide>
INLINE void exact_tile(const ATile& a, int rows, const WTile& w, Segment* registers, ExactPlan plan) {
  constexpr int kRows = ER, kAcross = EV, kAcrossOneRow = kVectors;
  int row = 0;
  for (; row + kRows <= rows; row += kRows) {
    for (int v = 0; v < kVectors; v += kAcross) exact_patch<kRows, kAcross, Wide>(a, row, w, v, registers, plan);
  }
  for (; row < rows; ++row) exact_patch<1, kAcrossOneRow, Wide>(a, row, w, 0, registers, plan);
}

}  // namespace
}  // namespace meshtwin
