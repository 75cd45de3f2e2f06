// The chip's roundings, sums and products in integers, on float32 bit patterns. They hold for every input: exponent 255
// is an ordinary exponent, and denormals count as zero. csrc/kernels/arithmetic.h and matrix_unit.h have them for
// vectors.
//
// Defines: those of steps.h.
#pragma once

#include "steps.h"

constexpr u32 kSign = 0x80000000;
constexpr int kAbsent = -4096;  // the exponent of nothing: below every real one

INLINE int exponent_of(u32 x) { return x >> 23 & 255; }  // biased
INLINE int with_sign_of(u32 x, int magnitude) { return x & kSign ? -magnitude : magnitude; }

// Flushed, with NaN as infinity.
INLINE u32 fit(u32 x) { return x & kExponent ? min(int(x & ~kSign), int(kExponent)) | (x & kSign) : 0; }

// To bfloat16, with ties away.
INLINE u32 near(u32 x) { return (fit(x) + 0x8000) & 0xFFFF0000; }

// The top bits of the significand as an integer, or 0 for zero and denormals.
template <int Bits>
INLINE int significand_of(u32 x) {
  return x & kExponent ? (x << 8 | kSign) >> (32 - Bits) : 0;
}

// x / 2^shift for shift >= 0 and |x| < 2^30, with ties toward +infinity: away from zero for a magnitude.
INLINE int shift_up(int x, int shift) { return (((x + x) >> min(shift, 31)) + 1) >> 1; }

// x / 2^(top - Bits + 1), with ties away. `top` is a biased exponent, no smaller than that of x.
template <int Bits>
INLINE int units_away(u32 x, int top) {
  return with_sign_of(x, shift_up(significand_of<Bits>(x), top - exponent_of(x)));
}

// fit(x * 2^power), for an x that is zero or normal.
INLINE u32 scaled(u32 x, int power) {
  const int exponent = exponent_of(x) + power;
  return exponent <= 0 || !x ? 0 : exponent >= 255 ? (x & kSign) | kExponent : x + binades(power);
}

// The register's value for `units` multiples of 2^(top - 10). The 32-bit register holds such a sum whole.
INLINE u32 from_units(int units, int top) {
  const u32 sum = as_bits(float(units));
  return scaled(FP32_DEST ? sum : (sum + 0x8000) & 0xFFFF0000, top - (kBias + 10));
}

// The matrix unit's addition.
INLINE u32 unit_sum(u32 a, u32 b) {
  const int top = max(exponent_of(a), exponent_of(b));
  return from_units(units_away<11>(a, top) + units_away<11>(b, top), top);
}

// The packer adding into memory. What IEEE calls NaN is an infinity, with the sign of the term that caused it.
INLINE u32 packer_sum(u32 a, u32 b, bool is_float32) {
  const float sum = as_float(a) + as_float(b);
  const bool only_b_is_nan = (b & ~kSign) > kExponent && (a & ~kSign) <= kExponent;
  const u32 whole = sum == sum ? fit(as_bits(sum)) : ((only_b_is_nan ? b : a) & kSign) | kExponent;
  return is_float32 ? whole : as_bits(nearest_bfloat16(as_float(whole)));
}

// A group's sum, in units of 2^(top - 10). Both are 0 if the group is absent.
struct GroupSum {
  int units, top;
};

// Of `Count` products in one phase. `a(j)` and `w(j)` give their operands.
template <int Count, class A, class W>
INLINE GroupSum group_sum(A a, W w, int phase) {
  u32 x[Count], y[Count];
  int exponents[Count], top = kAbsent, units = 0;
  UNROLL for (int j = 0; j < Count; ++j) {
    x[j] = a(j), y[j] = w(j);
    const int of_a = exponent_of(x[j]), of_w = exponent_of(y[j]);
    exponents[j] = min(of_a, of_w) ? of_a + of_w : kAbsent, top = max(top, exponents[j]);
  }
  // A zero's product lies so far below any other that it rounds to nothing. A's low part gains three zeros.
  const int a_shift = phase >= 2 ? 10 : 17, a_mask = phase >= 2 ? 120 : 127, w_shift = phase % 2 ? 14 : 19;
  UNROLL for (int j = 0; j < Count; ++j) {
    const int product = ((x[j] | binades(1)) >> a_shift & a_mask) * ((y[j] | binades(1)) >> w_shift & 31);
    units += with_sign_of(x[j] ^ y[j], shift_up(product, top - exponents[j]));
  }
  top -= kBias + offset_of(phase);
  return top > 0 ? GroupSum{units, top} : GroupSum{};
}

// Two groups enter the register.
INLINE u32 integer_step(u32 d, GroupSum first, GroupSum second, int minus_one_unit) {
  constexpr int kFiner = 13;  // the terms meet on a grid of 2^(top - 23)
  const int top = max(max(first.top, second.top), exponent_of(d));
  const int held = shift_up(significand_of<24>(d), top - exponent_of(d));
  const int sum0 = shift_up(first.units * (1 << kFiner), top - first.top);
  const int sum1 = shift_up(second.units * (1 << kFiner), top - second.top);
  if (!FP32_DEST) {
    return from_units(shift_up(sum0, kFiner) + shift_up(sum1, kFiner) + with_sign_of(d, shift_up(held, kFiner)), top);
  }
  int units = sum0 + sum1 + with_sign_of(d, held);
  if (units == -1) units = minus_one_unit;
  // Twice the size is one more where it has more than 24 bits, which makes a tie go away from zero.
  const int size = max(units, -units);
  return scaled(as_bits(float(size + size + (size >= 1 << 24))) | (units & kSign), top - (kBias + 24));
}

// The matrix unit's product. The first operand is cut as weights are, and the second as activations.
INLINE u32 unit_product(u32 w, u32 a) {
  u32 d = 0;
  UNROLL for (int phase = 0; phase < FIDELITY_PHASES; ++phase) {
    d = integer_step(d, group_sum<1>([&](int) { return a; }, [&](int) { return w; }, phase), {}, -1);
  }
  return d;
}

// A stored value's bits, whatever its exponent.
INLINE u32 word_at(int format, const Byte* segment, int column) {
  if (format == F32) return load<u32>(segment + 4 * column);
  if (format == BF16) return u32(load<unsigned short>(segment + 2 * column)) << 16;
  const int q =
      format == BF8 ? (signed char)segment[column] : (signed char)(segment[column % 16] << (column < 16 ? 4 : 0)) >> 4;
  const int exponent = segment[bytes_of(format) - 2 + column / 16];
  return q ? as_bits(float(q)) + binades(exponent - kBias - places_of(format)) : 0;
}
