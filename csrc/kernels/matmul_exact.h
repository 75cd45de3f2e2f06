// The matrix unit's arithmetic for ordinary exponents and many rows, with one FMA for each product and phase.
#pragma once

#include <type_traits>

#include "matmul_step.h"

namespace meshtwin {
namespace {

// Each byte of `tops` is an anchor's biased exponent. Two at a time become the top halves of floats. The later group's
// anchor keeps the earlier one's as its low half, which is a few of its last places, and so harmless.
INLINE void group_anchors(U tops, F (&anchors)[kGroups]) {
  UNROLL for (int g = 0; g < 2; ++g) {
    const U both =
        and_or(g ? tops >> 1 : tops << 7, kExponent | kExponent >> 16, kHalfSignificand | kHalfSignificand >> 16);
    anchors[g] = F(both << 16), anchors[g + 2] = F(both);
  }
}

// With 16 registers, three rows by four vectors need the fewest loads for each product.
constexpr int kPatchRows = kRegisters == 32 ? 4 : 3, kPatchVectors = kRegisters == 32 ? 2 : 4;

// One tile of K into a patch of the register.
template <int Rows, class Step>
class Patch {
 public:
  static NOINLINE void multiply(const ATile& a, int row, const WTile& w, int vector, U* d, ExactPlan plan) {
    Anchors anchors;
    Step steps[kSize];
    find_anchors(a.distances + row, w.exponents[0] + vector, anchors);
    if constexpr (kOverlaps) UNROLL for (int i = 0; i < kSize; ++i) steps[i].held = Step::hold(d[place(i)]);
    for (int index = 0; index < plan.fidelity_phases; ++index) {
      const Phase phase = kPhases[index];
      const Parts parts{(phase.low_a ? a.low : a.high)[row], (phase.low_w ? w.low : w.high)[0] + vector};
      const Turn first = plan.turn(2 * index), second = plan.turn(2 * index + 1);
      if constexpr (!kOverlaps) {
        in_turns(parts, anchors, index, plan, d);
      } else if (plan.has_products(phase)) {
        UNROLL for (int g = 0; g <= kGroups; ++g) overlap(g, parts, anchors, g <= 2 ? first : second, steps);
      } else {
        NO_UNROLL for (int i = 0; i < 2; ++i)
            take_steps<kSize, false>(steps, anchors.tops[i], {}, {}, i ? second : first);
      }
    }
    if constexpr (kOverlaps) UNROLL for (int i = 0; i < kSize; ++i) d[place(i)] = Step::release(steps[i].held);
  }

 private:
  static constexpr int kSize = Rows * kPatchVectors;
  static constexpr bool kOverlaps = kRegisters == 32;

  struct Anchors {
    F groups[kGroups][kSize], tops[2][kSize];
  };

  // What a phase multiplies.
  struct Parts {
    const float* a;
    const F* w;
  };

  static constexpr int row_of(int i) { return i / kPatchVectors; }
  static constexpr int vector_of(int i) { return i % kPatchVectors; }
  static constexpr int place(int i) { return row_of(i) * kVectors + vector_of(i); }

  // If the weights' exponents can stay in registers, one row's anchors are stored while the next row's are found.
  static INLINE void find_anchors(const uint32_t (*distances)[kGroup], const U* exponents, Anchors& anchors) {
    constexpr int kAtOnce = kOverlaps ? kPatchVectors : kSize;
    NO_UNROLL for (int first = 0; first < kSize; first += kAtOnce) {
      Bytes tops[kAtOnce];
      UNROLL for (Bytes& each : tops) each = Bytes{} + uint8_t{kFloor};
      UNROLL for (int j = 0; j < kGroup; ++j) {
        UNROLL for (int i = 0; i < kAtOnce; ++i) {
          const U of_w = exponents[j * kVectors + vector_of(i)], of_a = splat(distances[row_of(first) + row_of(i)][j]);
          tops[i] = max(tops[i], saturating_sub(Bytes(of_w), Bytes(of_a))), keep(tops[i]);
        }
      }
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        F each[kGroups];
        group_anchors(U(tops[i]), each);
        UNROLL for (int g = 0; g < kGroups; ++g) anchors.groups[g][first + i] = each[g];
        UNROLL for (int g = 0; g < kGroups; g += 2) anchors.tops[g / 2][first + i] = Step::top_of(each[g], each[g + 1]);
      }
    }
  }

  // The factors of the patch's shorter side stay in registers.
  static INLINE void add_products(Parts parts, int k, F* sums) {
    UNROLL for (int n = 0; n < kSize; ++n) {
      const int i = kPatchRows < kPatchVectors ? n % Rows * kPatchVectors + n / Rows : n;
      accumulate(sums[i], splat(parts.a[row_of(i) * kTile + k]), parts.w[k * kVectors + vector_of(i)]);
    }
  }

  // With 32 vector registers, nothing but the anchors goes through memory. The products of group g keep the FMA units
  // busy, while the others take the half of a step that belongs to the group before it.
  static INLINE void overlap(int g, Parts parts, const Anchors& anchors, Turn turn, Step* steps) {
    const int opening = g % 2 ? Step::kOpening : 0, closing = g % 2 ? 0 : Step::kClosing;
    const int count = g == 0 ? 0 : (1 + opening + Step::kAdding + closing) * kSize;
    F sums[kSize];
    reload();
    UNROLL for (int i = 0; i < kSize; ++i) sums[i] = g < kGroups ? anchors.groups[g][i] : F{};
    UNROLL for (int j = 0; j < kGroup; ++j) {
      if (g < kGroups) add_products(parts, g * kGroup + j, sums);
      UNROLL for (int n = count * j / kGroup; n < count * (j + 1) / kGroup; ++n) {
        const int i = n % kSize, stage = n / kSize - 1;
        Step& step = steps[i];
        if (stage < 0) {
          step.sum = Step::since(anchors.groups[g - 1][i], step.sum, turn.offset), keep(step.sum);
        } else if (stage < opening) {
          step.open(stage, anchors.tops[g / 2][i]);
        } else if (stage < opening + Step::kAdding) {
          step.add(stage - opening, step.sum);
        } else {
          step.close(stage - Step::kAdding, turn);
        }
      }
    }
    UNROLL for (int i = 0; i < kSize; ++i) steps[i].sum = sums[i];
  }

  // With 16, the products' sums fill them all, and a phase's steps come afterwards. Each is a function of its own, so
  // that the compiler keeps none of one's constants in the other's registers.
  static INLINE void in_turns(Parts parts, const Anchors& anchors, int index, ExactPlan plan, U* d) {
    F groups[kGroups][kSize];
    if (plan.has_products(kPhases[index])) {
      UNROLL for (int g = 0; g < kGroups; ++g) {
        const Parts own{parts.a + g * kGroup, parts.w + g * kGroup * kVectors};
        sum_group(own, anchors.groups[g], kPhases[index].offset, groups[g]);
      }
    } else {
      std::memset(groups, 0, sizeof groups);
    }
    const Turn first = plan.turn(2 * index), second = plan.turn(2 * index + 1);
    (index == 0 ? add_pair<true, false> : add_pair<false, false>)(anchors.tops[0], groups, first, d);
    (index == plan.fidelity_phases - 1 ? add_pair<false, true> : add_pair<false, false>)(anchors.tops[1], groups + 2,
                                                                                         second, d);
  }

  static NOINLINE void sum_group(Parts parts, const F* anchors, int offset, F* out) {
    F sums[kSize];
    UNROLL for (int i = 0; i < kSize; ++i) sums[i] = anchors[i];
    UNROLL for (int j = 0; j < kGroup; ++j) add_products(parts, j, sums);
    reload();
    UNROLL for (int i = 0; i < kSize; ++i) out[i] = Step::since(anchors[i], sums[i], offset);
  }

  template <bool Holds, bool Releases>
  static NOINLINE void add_pair(const F* tops, const F (*groups)[kSize], Turn turn, U* d) {
    UNROLL for (int first = 0; first < kSize; first += kPatchVectors, d += kVectors) {
      Step steps[kPatchVectors];
      reload();
      if constexpr (std::is_same_v<Step, WideStep<false>> && !Holds) {
        const bool is_likely = turn.offset == kPhases[3].offset;  // earlier phases' steps are too often large
        if (is_likely && take_small_steps<kPatchVectors>(d, tops + first, groups[0] + first, groups[1] + first, turn))
          continue;
      }
      UNROLL for (int i = 0; i < kPatchVectors; ++i) {
        steps[i].held = Holds ? Step::hold(d[i]) : F(d[i]), keep(steps[i].held);
      }
      take_steps<kPatchVectors>(steps, tops + first, groups[0] + first, groups[1] + first, turn);
      UNROLL for (int i = 0; i < kPatchVectors; ++i) d[i] = Releases ? Step::release(steps[i].held) : U(steps[i].held);
    }
  }
};

// As many rows at a time as fit the vector registers, and then the rest.
template <class Step, int Rows = kPatchRows>
INLINE void exact_tile(const ATile& a, int row, int rows, const WTile& w, Segment* registers, ExactPlan plan) {
  for (; row + Rows <= rows; row += Rows) {
    for (int v = 0; v < kVectors; v += kPatchVectors)
      Patch<Rows, Step>::multiply(a, row, w, v, registers[row].v + v, plan);
  }
  if constexpr (Rows > 1) exact_tile<Step, Rows - 1>(a, row, rows, w, registers, plan);
}

}  // namespace
}  // namespace meshtwin
