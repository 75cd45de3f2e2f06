// The chip's roundings and sums, on float32 bit patterns. They hold for every input: exponent 255 is an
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

// The packer's rounding of any single value.
INLINE U packer_round(U x, int bits) {
  const uint32_t last_place = 1u << (24 - bits);
  return (fit(x) + last_place / 2) & (0 - last_place);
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
INLINE U from_units(I units, I top, bool fp32_dest) {
  U sum = U(to_float(units));
  return scale(fp32_dest ? sum : round_away<8>(sum), top - (kBias + 10));
}

// The matrix unit's addition.
INLINE U add(U a, U b, bool fp32_dest) {
  I top = max(exponent_of(a), exponent_of(b));
  return from_units(units_away<11>(a, top) + units_away<11>(b, top), top, fp32_dest);
}

// fit(a + b) with ties to even: the packer's accumulation in L1.
INLINE U add_even(U a, U b, bool fp32_dest) {
  I shift = max(exponent_of(a), exponent_of(b)) - kBias;
  U sum = U(F(scale(flush(a), -shift)) + F(scale(flush(b), -shift)));
  return scale(flush(fp32_dest ? sum : round_even_to_bf16(sum)), shift);
}

}  // namespace
}  // namespace meshtwin
