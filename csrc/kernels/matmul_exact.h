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

// The sums of one group's rounded products. For the 16-bit register, a little of their last place makes ties go up.
template <int Rows, int Vectors, bool Wide>
INLINE void sum_group(const float* a, const F* w, const Patch<Rows, Vectors>& anchors, Patch<Rows, Vectors>& result) {
  Patch<Rows, Vectors> sums;
  EACH sums[r][v] = anchors[r][v];
  UNROLL for (int k = 0; k < kGroup; ++k) ALL(sums, fma(splat(a[r * kTile + k]), w[k * kVectors + v], sums[r][v]));
  asm volatile("" ::: "memory");  // or the anchors would be held in registers, which have no room for them
  EACH result[r][v] =
      Wide ? sums[r][v] - anchors[r][v] : fma(anchors[r][v], splat(0x1p-26f), sums[r][v] - anchors[r][v]);
}

// Two groups' sums, which are 2^offset times too large, as are their anchors.
struct Step {
  const F *sums[2], *anchors[2];
  int offset;
};

template <int Rows, int Vectors>
INLINE void step_narrow(U* d, const Step& step) {
  const U lower = splat(uint32_t(step.offset) << 23);
  const F scale = F(U(splat(1.0f)) - lower), nudge = F(U(splat(0x1.8p-38f)) + lower);
  Patch<Rows, Vectors> anchor, total;
  ALL(anchor, F(U(larger(step.anchors[0][r * Vectors + v], step.anchors[1][r * Vectors + v])) - lower));
  ALL(anchor, larger(anchor[r][v], F((d[r * kVectors + v] & kExponent) + (13 << 23 | kHalfSignificand))));
  ALL(total, fma(F(d[r * kVectors + v]), splat(1 + 0x1p-20f), anchor[r][v]));
  UNROLL for (const F* sums : step.sums) {
    // A little of the step's last place does what rounding twice does.
    ALL(total, fma(fma(anchor[r][v], nudge, sums[r * Vectors + v]), scale, total[r][v]));
  }
  EACH d[r * kVectors + v] = round_away<8>(U(total[r][v] - anchor[r][v]));
}

template <int Rows, int Vectors>
INLINE void step_wide(U* d, const Step& step) {
  const U lower = splat(uint32_t(step.offset) << 23);
  Patch<Rows, Vectors> per_unit;
  I units[Rows][Vectors];
  ALL(per_unit,
      F(U(larger(step.anchors[0][r * Vectors + v], step.anchors[1][r * Vectors + v])) - (lower + (13 << 23))));
  ALL(per_unit,
      F((2u * kBias + 23) * (1u << 23) - (U(larger(per_unit[r][v], F(d[r * kVectors + v] & ~kSign))) & kExponent)));
  ALL(units, truncate(fma(F(d[r * kVectors + v]), per_unit[r][v],
                          F((d[r * kVectors + v] & kSign) | U(splat(0x1.fffffep-2f))))));
  UNROLL for (const F* sums : step.sums) {
    ALL(units, units[r][v] + floor_to_int(fma(sums[r * Vectors + v], F(U(per_unit[r][v]) - lower), splat(0.5f))));
  }
  ALL(units, I(to_float_away(units[r][v] == -1 ? splat(-(1 << 27)) : units[r][v])));
  EACH d[r * kVectors + v] = U(F(units[r][v]) * F((2u * kBias << 23) - U(per_unit[r][v])));
}

#undef ALL
#undef EACH

// One tile of K into a patch of the register.
template <int Rows, int Vectors, bool Wide>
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
      }
    } else {
      std::memset(sums, 0, sizeof sums);
    }
    NO_UNROLL for (int g = 0; g < kGroups; g += 2) {
      NO_UNROLL for (int r = 0; r < Rows; r += kStepRows) {
        const Step step{{sums[g][r], sums[g + 1][r]}, {anchors[g][r], anchors[g + 1][r]}, phase.offset};
        (Wide ? step_wide<kStepRows, Vectors> : step_narrow<kStepRows, Vectors>)(registers[row + r].v + vector, step);
      }
    }
  }
}

// As many rows at a time as the vector registers allow, and then what is left over.
template <bool Wide, int Rows = kRegisters == 32 ? 8 : 6>
INLINE void exact_tile(const ATile& a, int row, int rows, const WTile& w, Segment* registers, ExactPlan plan) {
  constexpr int kAcross = Rows > 2 || kVectors < 4 ? 2 : 4;
  for (; row + Rows <= rows; row += Rows) {
    for (int v = 0; v < kVectors; v += kAcross) exact_patch<Rows, kAcross, Wide>(a, row, w, v, registers, plan);
  }
  if constexpr (Rows > 1) exact_tile<Wide, (Rows > 4 ? 4 : Rows / 2)>(a, row, rows, w, registers, plan);
}

}  // namespace
}  // namespace meshtwin
