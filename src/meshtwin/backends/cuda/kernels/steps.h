// The chip's step into the register, in float32, for exponents well inside its range.
//
// The method is that of csrc/kernels/matmul_step.h, which derives it: a sum that starts at an *anchor* is rounded onto
// the anchor's grid, and the register is *held* in the scale of the phase that it is about to meet. A GPU can also
// round downward, which shortens it.
//
// Defines: FIDELITY_PHASES, FP32_DEST, A_HAS_LOW (whether any phase reads a low part of A) and W_FORMAT.
#pragma once

#include "problem.h"

// The 16-bit register is held 2^13 times too large, so that its exponent is that of its anchor.
constexpr int kLead = FP32_DEST ? 0 : 13;
// Times a step's anchor, 1/2 + 2^-14 of its last place.
constexpr float kNudge = 2731.0f / 4096 * 0x1p-24f;

INLINE constexpr int offset_of(int phase) { return phase % 2 * 5 + phase / 2 * 7; }
INLINE constexpr bool has_products(int phase) {
  return (phase < 2 || A_HAS_LOW) && (phase % 2 == 0 || W_FORMAT != BF4);
}

// From the scale of one of a tile's steps, two to a phase, to that of the next.
INLINE constexpr int turn_after(int step) { return offset_of((step + 1) / 2 % FIDELITY_PHASES) - offset_of(step / 2); }

// A group without products is given the exponent `floor`. That changes nothing if no other group lies below this.
INLINE constexpr int lowest_product(int floor) { return floor + offset_of(FIDELITY_PHASES - 1); }

INLINE float step_anchor(float held, float top) {
  return as_float(and_or(as_bits(fmaxf(fabsf(held), top)), kExponent, FP32_DEST ? 0 : 1 << 22));
}

// Both sums already hold the nudge, so rounding them down is the chip's rounding.
INLINE float narrow_step(float held, float anchor, float first, float second, int turn) {
  const float total = add_down(add_down(fmaf(held, (1 + 0x1p-20f) * 0x1p-13f, anchor), first), second);
  return as_float((as_bits(total - anchor) + binades(kLead + turn) + 0x8000) & 0xFFFF0000);
}

// The sum needs more than 24 bits, so it is taken in integers.
INLINE float wide_step(float held, float power, float first, float second, int turn, int minus_one_unit) {
  const float per_unit = as_float(binades(2 * kBias + 23) - as_bits(power));
  int units = int(fma_to_zero(held, per_unit, as_float(and_or(as_bits(held), 0x80000000, 0x3F000000))));
  units += floor_to_int(fma_down(first, per_unit, 0.5f)) + floor_to_int(fma_down(second, per_unit, 0.5f));
  if (units == -1) units = minus_one_unit;
  const float high = float(units & ~63), rounded = high + fmaf(high, 0x1p-30f, float(units & 63));
  return rounded * as_float(as_bits(power) + binades(turn - 23));
}

// What Wormhole's 32-bit register makes of a step that totals minus one last place.
template <class AnyProblem>
INLINE int minus_one_unit_of(const AnyProblem& p) {
  return p.accumulator_bug ? -(1 << 27) : -1;
}

// The 16-bit register holds a zero as a number too small to count.
INLINE float zero_if_tiny(float held) { return fabsf(held) < (FP32_DEST ? 0x1p-126f : 0x1p-100f) ? 0 : held; }

// Between the held register and the bits of its true value, which is 2^scale times that of the kernel's products.
INLINE u32 released(float held, int scale) { return as_bits(zero_if_tiny(held) * power_of_two(scale - kLead)); }
INLINE float held_from(u32 sum, int scale) { return sum ? as_float(sum + binades(kLead - scale)) : 0; }

// Whether a sum from an earlier call has no bit below the grid of `floor`, and is far from overflow in either scale.
INLINE bool can_resume(u32 sum, int scale, int floor) {
  const int exponent = field_of(as_float(sum)) - kBias;
  return !sum || (exponent >= max(floor + 13 + scale, -100) && exponent <= 100 + min(scale, 0));
}
