// The step that adds two groups of products to the register, for ordinary exponents, in float32.
//
// A sum that starts at 1.5 * 2^(x + 13) has 2^(x - 10) as its last place, so every addition rounds onto that grid.
// Such a start is an *anchor*. A group of 8 products has one, for its largest exponent T. So has a step, for the
// largest exponent S of its three terms. docs/contributing/kernels.md has the outline.
//
// A phase's products are 2^offset times too large, so that all phases share their anchors. The register is *held* in
// the scale of the phase that it is about to meet. A step comes in *stages* of one instruction or two, which the
// kernels interleave with those of other steps and with products, so that no instruction waits for the one before.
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
constexpr int kLead = kFloatPlaces - kProductPlaces;
constexpr float kLeadFactor = 1 << kLead;
constexpr uint32_t kHalfSignificand = binades(1) / 2;

// Floats that are positive compare as their bits do, and integer units have time to spare.
INLINE F larger(F a, F b) { return F(max(I(a), I(b))); }

INLINE F anchor_of(U leading) { return F(and_or(leading, kExponent, kHalfSignificand)); }

// What differs from step to step: the offset of its phase, and that of the next step's.
struct Turn {
  int offset, next;
  int32_t minus_one_unit;
};

struct ExactPlan {
  int fidelity_phases;
  bool a_has_low, w_has_low;
  int32_t minus_one_unit;

  INLINE bool has_products(Phase phase) const { return (a_has_low || !phase.low_a) && (w_has_low || !phase.low_w); }

  // Of a tile's steps, two to a phase.
  INLINE Turn turn(int step) const {
    return {kPhases[step / 2].offset, step + 1 < 2 * fidelity_phases ? kPhases[(step + 1) / 2].offset : 0,
            minus_one_unit};
  }
};

// In lifted tiles, what the chip would flush has to be cleared: a group, or the register, with so much of a lead.
INLINE F unless_absent(F sum, F anchor, int offset) {
  return I(anchor) > int32_t(binades(kFloor + 1 + offset)) ? sum : F{};
}

INLINE F unless_underflow(F held, int lead) {
  return I(U(held) & kExponent) > int32_t(binades(kLift + lead)) ? held : F{};
}

// The 16-bit register is held another 2^13 times too large, so that its exponent is that of its anchor. That is done by
// adding to the exponent, which makes of zero a number that is too small to count, and that `release` flushes.
//
// In units of 2^(S - 10), the chip rounds a group's sum x up twice, to 2^-13 and to 1. That is floor(x + 1/2 + 2^-14).
// An addition rounds once, to nearest, so x is nudged first. With g its last place:
// - by the step's anchor * 1.5 * 2^-38 = 9/8 * 2^-14, which takes x just past a tie that it lacks 2^-14 of;
// - if float32 could lose that nudge, because the instruction set cannot round it up, also by 3/16 g.
// The next x below stays short of the tie. For g from 2^-13 to 1/2 it lacks g, and the nudges are about 3/4 g. For
// g = 2^-14 or 2^-15 it lacks 2^-14 + g, and they are under 2^-14 + g / 2. With g = 1, x is whole, and with a finer
// g than all these, |x| < 0.49: neither is near a tie.
template <bool Lifted>
struct NarrowStep {
  static constexpr int kOpening = 3, kAdding = 2, kClosing = 3;
  F held, sum, anchor;

  static INLINE F hold(U d) { return F(d) * kLeadFactor; }
  static INLINE U release(F held) { return U(held * (1 / kLeadFactor)); }
  static INLINE F top_of(F first, F second) { return larger(first, second); }

  // The chip rounds the old value with ties away. It has 8 bits, so growing it by 2^-20 of itself moves only ties; and
  // float32's 24 bits keep the growth where the multiply-add is not fused.
  INLINE void open(int stage, const F& top) {
    if (stage == 0) anchor = anchor_of(U(held)), keep(anchor);
    if (stage == 1) anchor = larger(anchor, top), keep(anchor);
    if (stage == 2) held = fma(held, shared((1 + 0x1p-20f) / kLeadFactor), anchor), keep(held);
  }

  // What a group's products have added to `start`. Its nudge is 3/16 g = start * 2^-26.
  static INLINE F since(F start, F end, int offset) {
    const F sum = kRoundsUp ? end - start : fma(start, shared(0x1p-26f), end - start);
    return Lifted ? unless_absent(sum, start, offset) : sum;
  }

  INLINE void add(int stage, const F& group) {
    if (stage == 0) sum = fma_up(anchor, shared(0x1.8p-38f), group), keep(sum);
    if (stage == 1) held += sum, keep(held);
  }

  INLINE void close(int stage, Turn turn) {
    if (stage == 0) held -= anchor, keep(held);
    if (stage == 1) held = F(U(held) + (binades(kLead + turn.next - turn.offset) + 0x8000)), keep(held);
    if (stage == 2) held = F(chop<8>(U(held))), held = Lifted ? unless_underflow(held, kLead + turn.next) : held;
  }
};

// The sum needs more than 24 bits, so it is taken in integers, which count units of 2^(S - 23) = 1 / per_unit.
template <bool Lifted>
struct WideStep {
  static constexpr int kOpening = 4, kAdding = 3, kClosing = 6;
  static constexpr uint32_t kJustUnderHalf = 0x3EFFFFFF;
  F held, sum, per_unit;

  static INLINE F hold(U d) { return F(d); }
  static INLINE U release(F held) { return U(held); }
  static INLINE F top_of(F first, F second) { return F((U(larger(first, second)) & kExponent) - binades(kLead)); }

  // Adding the float before 1/2 to a magnitude and truncating rounds ties away. With 1/2 itself, the addition would
  // round up this very float, and every odd integer from 2^23.
  INLINE void open(int stage, const F& top) {
    if (stage == 0) per_unit = larger(F(U(held) & kExponent), top), keep(per_unit);
    if (stage == 1) per_unit = F(kReciprocal + binades(kFloatPlaces) - U(per_unit)), keep(per_unit);
    if (stage == 2) held = fma(held, per_unit, F(and_or(U(held), kSign, kJustUnderHalf))), keep(held);
    if (stage == 3) held = F(truncate(held)), keep(held);
  }

  static INLINE F since(F start, F end, int offset) {
    return Lifted ? unless_absent(end - start, start, offset) : end - start;
  }

  INLINE void add(int stage, const F& group) {
    if (stage == 0) sum = fma(group, per_unit, shared(0.5f)), keep(sum);
    if (stage == 1) sum = F(floor_to_int(sum)), keep(sum);
    if (stage == 2) held = F(U(held) + U(sum)), keep(held);  // unsigned, since unused lines hold anything
  }

  // The units, below 2^29, are cut into two floats. The lower takes 2^-30 of the upper, which is less than half a unit,
  // so that their sum has its ties away from zero.
  INLINE void close(int stage, Turn turn) {
    if (stage == 0) held = F(I(held) == -1 ? splat(turn.minus_one_unit) : I(held)), keep(held);
    if (stage == 1) sum = to_float(I(held) & 63), keep(sum);
    if (stage == 2) held = to_float(I(held) & ~63), keep(held);
    if (stage == 3) sum = fma(held, shared(0x1p-30f), sum), keep(sum);
    if (stage == 4) held += sum, keep(held);
    if (stage == 5) held *= F(kReciprocal + binades(turn.next - turn.offset) - U(per_unit));
    if (stage == 5 && Lifted) held = unless_underflow(held, turn.next);
  }
};

// A step into the 32-bit register is *small* if its sums and their exponents stay below a quarter of the register's
// power of two, and neither sum takes the register out of its binade. It then only rounds each sum to the register's
// last place, with ties up, and so does a float addition, once the sum is nudged up by one or two of its own places.
// False, with nothing changed, unless all of the steps are small.
template <int Count>
INLINE bool take_small_steps(U* d, const F* tops, const F* first, const F* second, Turn turn) {
  U moved{}, sums[Count];
  I excess{};
  UNROLL for (int i = 0; i < Count; ++i) {
    const F one = F(U(first[i]) & ~kSign), other = F(U(second[i]) & ~kSign);
    const F halfway = F(d[i]) + fma(one, splat(0x1p-23f), first[i]);
    sums[i] = U(halfway + fma(other, splat(0x1p-23f), second[i]));
    moved |= (d[i] ^ U(halfway)) | (d[i] ^ sums[i]);
    excess = max(excess, I(U(larger(larger(one, other), tops[i])) - (d[i] & kExponent) + (binades(2) + 1)));
  }
  if (any(moved >> kFloatPlaces | U(excess))) return false;
  UNROLL for (int i = 0; i < Count; ++i) d[i] = sums[i] + binades(turn.next - turn.offset);
  return true;
}

// A whole step for each of `Count` vectors. The sums are what `since` gives. Products of zero have none, but still
// round the register to their grid.
template <int Count, bool HasSums = true, class Step>
INLINE void take_steps(Step* steps, const F* tops, const F* first, const F* second, Turn turn) {
#define EACH(stages) UNROLL for (int stage = 0; stage < Step::stages; ++stage) UNROLL for (int i = 0; i < Count; ++i)
  EACH(kOpening) steps[i].open(stage, tops[i]);
  if constexpr (HasSums) {
    EACH(kAdding) steps[i].add(stage, first[i]);
    EACH(kAdding) steps[i].add(stage, second[i]);
  }
  EACH(kClosing) steps[i].close(stage, turn);
#undef EACH
}

}  // namespace
}  // namespace meshtwin
