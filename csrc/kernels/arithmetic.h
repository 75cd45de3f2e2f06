// The chip's roundings, sums and products, on float32 bit patterns. They hold for every input: exponent 255 is an
// ordinary exponent, and denormals count as zero.
#pragma once

#include "../calls.h"
#include "simd.h"

namespace meshtwin {
namespace {

constexpr uint32_t kSign = 0x80000000, kExponent = 0x7F800000, kSmallestNormal = 0x00800000;
constexpr int32_t kBias = 127;
constexpr int32_t kAbsent = -4096;  // the exponent of nothing: below every real one

INLINE I exponent_of(U x) { return I((x << 1) >> 24); }  // biased
INLINE U flush(U x) { return (x & kExponent) == 0 ? U{} : x; }
INLINE U fit(U x) { return flush(min(x & ~kSign, splat(kExponent)) | (x & kSign)); }
INLINE I with_sign_of(U x, I magnitude) { return I(x) < 0 ? -magnitude : magnitude; }

template <int Bits>
INLINE U chop(U x) {
  return x & (~0u << (24 - Bits));
}

// To so many significant bits. These two are for finite values and infinity; a carry may give infinity.
template <int Bits>
INLINE U round_away(U x) {
  return chop<Bits>(x + (1u << (23 - Bits)));
}

INLINE U round_even_to_bf16(U x) { return chop<8>(x + 0x7FFF + ((x >> 16) & 1)); }

// The top bits of the significand as an integer, or 0 for zero and denormals.
template <int Bits>
INLINE I significand_of(U x) {
  return (x & kExponent) == 0 ? I{} : I(((x << 8) | kSign) >> (32 - Bits));
}

// x / 2^shift for shift >= 0 and |x| < 2^30, with ties toward +infinity: away from zero for a magnitude.
INLINE I shift_up(I x, I shift) { return (((x + x) >> min(shift, splat(31))) + 1) >> 1; }

// x / 2^(top - Bits + 1), with ties away. `top` is a biased exponent, no smaller than that of x.
template <int Bits>
INLINE I units_away(U x, I top) {
  return with_sign_of(x, shift_up(significand_of<Bits>(x), top - exponent_of(x)));
}

// fit(x * 2^power), for an x that is zero or normal.
INLINE U scale(U x, I power) {
  I exponent = exponent_of(x) + power;
  U scaled = exponent >= 255 ? (x & kSign) | kExponent : x + (U(power) << 23);
  return (exponent <= 0) | (x == 0) ? U{} : scaled;
}

// An integer below 2^30, rounded to 24 bits with ties away.
INLINE F to_float_away(I x) {
  I magnitude = abs(x);
  I past_the_tie = magnitude + magnitude - (magnitude >= (1 << 24));
  return F(U(to_float(past_the_tie) * 0.5f) | (U(x) & kSign));
}

// The register's value for `units` multiples of 2^(top - 10). The 32-bit register holds such a sum whole.
INLINE U from_units(I units, I top, bool wide) {
  U sum = U(to_float(units));
  return scale(wide ? sum : round_away<8>(sum), top - (kBias + 10));
}

// The matrix unit's addition.
INLINE U add(U a, U b, bool wide) {
  I top = max(exponent_of(a), exponent_of(b));
  return from_units(units_away<11>(a, top) + units_away<11>(b, top), top, wide);
}

// The last sum of a ring: `own` and `left` are added on top of a register that holds `right`.
INLINE U add_three(U own, U left, U right, bool wide) {
  I pair_top = max(exponent_of(own), exponent_of(left)), top = max(pair_top, exponent_of(right));
  I pair = units_away<11>(own, pair_top) + units_away<11>(left, pair_top);
  if (!wide) return from_units(shift_up(pair, top - pair_top) + units_away<11>(right, top), top, false);
  I sum = shift_up(pair * (1 << 13), top - pair_top) + units_away<24>(chop<11>(right), top);
  return scale(U(to_float_away(sum)), top - (kBias + 23));
}

// fit(a + b) with ties to even: the packer's accumulation in L1.
INLINE U add_even(U a, U b, bool wide) {
  I shift = max(exponent_of(a), exponent_of(b)) - kBias;
  U sum = U(F(scale(flush(a), -shift)) + F(scale(flush(b), -shift)));
  return scale(flush(wide ? sum : round_even_to_bf16(sum)), shift);
}

// The product of the significands, rounded to 24 bits, with its sign; and the power of two that it lacks.
struct SplitProduct {
  U significand;
  I power;
};

INLINE SplitProduct split_product(U a, U b) {
  auto unit = [](U x) { return F((x & ~kExponent) | (kBias << 23)); };
  I zero = (exponent_of(a) == 0) | (exponent_of(b) == 0);
  return {zero ? U{} : U(unit(a) * unit(b)), exponent_of(a) + exponent_of(b) - 2 * kBias};
}

INLINE U multiply_exact(U a, U b) {
  SplitProduct product = split_product(a, b);
  return scale(product.significand, product.power);
}

INLINE U multiply_vector(U a, U b) {
  U product = round_even_to_bf16(multiply_exact(chop<11>(a), chop<11>(b)));
  I not_finite = (exponent_of(a) == 255) | (exponent_of(b) == 255);
  return not_finite & (a != 0) & (b != 0) ? ((a ^ b) & kSign) | kExponent : product;
}

INLINE U multiply_matrix(U a, U b) {
  I whole_a = significand_of<11>(a), whole_b = significand_of<11>(b);
  // The parts of `a` are in halves of their unit, since the low one has six bits.
  const I parts_a[2] = {(whole_a >> 6) * 2, whole_a & 63}, parts_b[2] = {whole_b >> 4, (whole_b & 15) * 8};
  const int offsets[4] = {0, 5, 7, 12};
  I nominal = (whole_a == 0) | (whole_b == 0) ? splat(kAbsent) : exponent_of(a) + exponent_of(b) - kBias;
  U sum{};
  UNROLL for (int term = 0; term < 4; ++term) {
    I term_top = nominal - offsets[term], top = max(term_top, exponent_of(sum));
    I units = shift_up(with_sign_of(a ^ b, parts_a[term & 1] * parts_b[term >> 1]), top - term_top + 1);
    sum = term_top <= 0 ? sum : from_units(units + units_away<11>(sum, top), top, false);
  }
  return sum;
}

INLINE U combine(Arithmetic arithmetic, U a, U b) {
  switch (arithmetic) {
    case Arithmetic::Add:
    case Arithmetic::AddWide:
      return add(a, b, arithmetic == Arithmetic::AddWide);
    case Arithmetic::MulVector:
      return multiply_vector(a, b);
    case Arithmetic::MulMatrix:
      return multiply_matrix(a, b);
    case Arithmetic::MulExact:
      return multiply_exact(a, b);
    case Arithmetic::AddVector:
      return add_even(chop<11>(a), chop<11>(b), false);
    default:
      return add_even(a, b, true);
  }
}

INLINE bool is_set(const Activation& activation) { return activation.relu || activation.table; }

INLINE U activate(const Activation& activation, U x) {
  if (activation.relu) return I(x) < 0 ? U{} : fit(x);
  if (!activation.table) return x;
  U index = x >> 16;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = activation.table[index[lane]];
  return x;
}

}  // namespace
}  // namespace meshtwin
