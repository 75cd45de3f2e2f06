// The matrix unit's products and reductions of vectors, for any exponents. All enter the register by the same step.
#pragma once

#include "arithmetic.h"

namespace meshtwin {
namespace {

constexpr int kGroup = 8, kGroups = kTile / kGroup;

// The units that a step leaves in the 32-bit register if it totals exactly -1. Wormhole has the accumulator bug.
constexpr int32_t minus_one_unit(bool accumulator_bug) { return accumulator_bug ? -(1 << 27) : -1; }

// A low part lies below its high part, which has 5 bits in W and 7 in A. `offset` is how far that lowers a product.
struct Phase {
  bool low_a, low_w;
  int offset;
};
constexpr Phase kPhases[4] = {{false, false, 0}, {false, true, 5}, {true, false, 7}, {true, true, 12}};

// A group's sum, in units of 2^(top - 10). Both are 0 if the group is absent.
struct GroupSum {
  I units, top;
};

constexpr GroupSum kNoGroup{I{}, I{}};

INLINE GroupSum if_present(I units, I top) { return {top > 0 ? units : I{}, max(top, I{})}; }

INLINE U step(U d, GroupSum first, GroupSum second, bool fp32_dest, bool accumulator_bug) {
  constexpr int kFiner = 13;  // the register's terms meet on a grid of 2^(top - 23)
  const I top = max(max(first.top, second.top), exponent_of(d)), held = units_away<24>(d, top);
  const I sum0 = shift_up(first.units * (1 << kFiner), top - first.top);
  const I sum1 = shift_up(second.units * (1 << kFiner), top - second.top);
  if (fp32_dest) {
    const I units = sum0 + sum1 + held;
    return scale(U(to_float_away(units == -1 ? splat(minus_one_unit(accumulator_bug)) : units)), top - (kBias + 23));
  }
  const I coarser = splat(kFiner);
  const I units = shift_up(sum0, coarser) + shift_up(sum1, coarser) + with_sign_of(d, shift_up(abs(held), coarser));
  return from_units(units, top, false);
}

INLINE U accumulate(U d, U a, U b, bool fp32_dest, bool accumulator_bug) {
  const I top = max(exponent_of(a), exponent_of(b));
  return step(d, {units_away<11>(a, top) + units_away<11>(b, top), top}, kNoGroup, fp32_dest, accumulator_bug);
}

// The product of a phase's parts of an 11-bit and a 10-bit significand.
INLINE I partial_product(I a, I w, Phase phase) {
  return (phase.low_a ? (a & 15) * 8 : a >> 4) * (phase.low_w ? w & 31 : w >> 5);
}

// A product for any exponents, step by step.
NOINLINE U multiply_in_steps(U w, U a, int fidelity_phases, bool fp32_dest) {
  const I whole_w = significand_of<10>(w), whole_a = significand_of<11>(a);
  const I nominal = (whole_w == 0) | (whole_a == 0) ? splat(kAbsent) : exponent_of(w) + exponent_of(a) - kBias;
  U d{};
  UNROLL for (int index = 0; index < 4; ++index) {
    if (index == fidelity_phases) break;
    const I units = with_sign_of(w ^ a, partial_product(whole_a, whole_w, kPhases[index]));
    const GroupSum term = if_present(units, nominal - kPhases[index].offset);
    if (fp32_dest) {
      d = step(d, term, kNoGroup, true, false);  // nothing cancels, so no bug shows
    } else {  // `step` in fewer instructions: a term of 12 bits is the same rounded once or twice
      const I top = max(term.top, exponent_of(d));
      d = from_units(shift_up(term.units, top - term.top) + units_away<11>(d, top), top, false);
    }
  }
  return d;
}

// Whether float32 holds every part of two magnitudes, and every product of those parts, exactly.
INLINE I is_ordinary_product(U w, U a) {
  constexpr uint32_t kLeastOperand = 16 << 23, kLeastSum = (kBias + 27u) << 23, kSpan = 224u << 23;
  const I lesser = min(I(w), I(a));
  const I inside = (lesser >= int32_t(kLeastOperand)) & (w + a - kLeastSum < kSpan);
  return (inside | (lesser == 0)) & (max(I(w), I(a)) < int32_t(kExponent));
}

// A later term of a product enters the 16-bit register. Both are magnitudes, and the register has the larger exponent.
// The term is rounded to 11 bits of that, with ties toward +infinity, and the sum to 8 with ties away: so both halves
// are added, and one chop does for both. `half` is that of the 8 bits, less one unit if the product is negative.
INLINE F add_term(F d, F term, U half) {
  return F(chop<8>(U(fma(F(U(d) & kExponent), splat(0x1p-11f), d + term)) + half));
}

// The first operand is cut as weights are, and the second as activations.
INLINE U multiply(U w, U a, int fidelity_phases, bool fp32_dest) {
  const U sign = (w ^ a) & kSign, size_w = chop<10>(w & ~kSign), size_a = chop<11>(a & ~kSign);
  if (any(U(~is_ordinary_product(size_w, size_a)))) return multiply_in_steps(w, a, fidelity_phases, fp32_dest);
  const F high_w = F(chop<5>(size_w)), high_a = F(chop<7>(size_a));
  const F low_w = F(size_w) - high_w, low_a = F(size_a) - high_a;
  F d = high_w * high_a;
  const U half = 0x8000 - (sign >> 31);
  auto add = [&](F term) ALWAYS_INLINE { d = fp32_dest ? d + term : add_term(d, term, half); };
  if (!fp32_dest) d = F(round_away<8>(U(d)));
  if (fidelity_phases > 1) add(low_w * high_a);
  if (fidelity_phases > 2) add(high_w * low_a);
  if (fidelity_phases > 3) add(low_w * low_a);
  return U(F(U(d) | sign) + 0.0f);  // no zero is negative
}

// The high and the low part of an operand, the low one scaled up by its phase's offset.
template <bool IsWeight>
INLINE void cut_in_parts(U x, F& high, F& low) {
  high = F(IsWeight ? chop<5>(x) : chop<7>(x));
  low = (F(IsWeight ? chop<10>(x) : chop<11>(x)) - high) * (IsWeight ? 0x1p5f : 0x1p7f);
}

template <int Groups>
struct GroupSums {
  I tops[Groups], units[4][Groups];  // by phase
};

// Of s * x[k], over so many groups of k, as one tile of a matmul would find them.
//
// Each group is scaled so that its largest exponent is 0. One anchor then serves every group, as in matmul_step.h.
template <int Groups, bool XIsWeight>
INLINE void sum_groups(U s, const U* x, GroupSums<Groups>& out) {
  constexpr int32_t kNegligible = 16 << 23;  // so far below its group's top, a value rounds to nothing
  const F anchor = splat(0x1.8p13f);         // its last place is 2^-10
  const F outward = splat(1 + 0x1p-15f);     // turns the ties of 12-bit products away from zero
  F of_s[2];
  cut_in_parts<!XIsWeight>((s & ~kExponent) | kBias << 23, of_s[0], of_s[1]);
  of_s[0] *= outward, of_s[1] *= outward;
  NO_UNROLL for (int g = 0; g < Groups; ++g) {
    const U* values = x + g * kGroup;
    I top = I(values[0] & kExponent);
    UNROLL for (int k = 1; k < kGroup; ++k) top = max(top, I(values[k] & kExponent));
    const I least = max(top - kNegligible, I{});
    F sums[4] = {anchor, anchor, anchor, anchor};
    UNROLL for (int k = 0; k < kGroup; ++k) {
      F of_x[2];
      const U scaled = (values[k] - U(top - (kBias << 23))) & U(I(values[k] & kExponent) > least);
      cut_in_parts<XIsWeight>(scaled, of_x[0], of_x[1]);
      UNROLL for (int index = 0; index < 4; ++index) {
        const Phase phase = kPhases[index];
        const bool low_x = XIsWeight ? phase.low_w : phase.low_a, low_s = XIsWeight ? phase.low_a : phase.low_w;
        sums[index] = fma(of_x[low_x], of_s[low_s], sums[index]);
      }
    }
    UNROLL for (int index = 0; index < 4; ++index) out.units[index][g] = I(sums[index]) - I(anchor);
    out.tops[g] = (top == 0) | (exponent_of(s) == 0) ? splat(kAbsent) : (top >> 23) + exponent_of(s) - kBias;
  }
}

// Into so many registers at once, since each step of one waits for the step before.
template <int Groups>
INLINE void add_groups(U* d, const GroupSums<Groups>* sums, int count, int fidelity_phases, bool fp32_dest,
                       bool accumulator_bug) {
  for (int index = 0; index < fidelity_phases; ++index) {
    NO_UNROLL for (int g = 0; g < Groups; g += 2) {
      for (int i = 0; i < count; ++i) {
        const auto group = [&](int n) ALWAYS_INLINE {
          return if_present(sums[i].units[index][n], sums[i].tops[n] - kPhases[index].offset);
        };
        d[i] = step(d[i], group(g), group(g + 1), fp32_dest, accumulator_bug);
      }
    }
  }
}

// d + the sum of s * x[k], with x cut as activations are.
template <int Groups>
INLINE U sum_products(U d, U s, const U* x, int fidelity_phases, bool fp32_dest, bool accumulator_bug) {
  GroupSums<Groups> sums;
  sum_groups<Groups, false>(s, x, sums);
  add_groups(&d, &sums, 1, fidelity_phases, fp32_dest, accumulator_bug);
  return d;
}

}  // namespace
}  // namespace meshtwin
