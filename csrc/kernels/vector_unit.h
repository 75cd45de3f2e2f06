// The vector unit's multiply-add and conversions, for every input. The `Revised` multiply-add is Blackhole's.
#pragma once

#include "arithmetic.h"

namespace meshtwin {
namespace {

constexpr uint32_t kNan = 0x7FC00000, kOne = 0x3F800000;
constexpr int kMadPlaces = 26;  // float32's 23, and three more, of which the last is sticky

// x / 2^shift towards zero, made odd if anything was lost. What is less than 1 vanishes.
INLINE I shift_to_odd(I x, I shift) {
  shift = min(shift, splat(31));
  const I kept = x >> shift;
  return kept | (((kept << shift) != x) & min(kept, splat(1)));
}

// The product of two 24-bit significands over 2^20, made odd if anything was lost. Float32 gives its top bits, and
// the product modulo 2^32 the others.
INLINE I product_to_odd(I a, I b) {
  const U low = U(a) * U(b);
  const I estimate = truncate(to_float(a) * to_float(b) * 0x1p-20f);
  return (estimate + (I(low - (U(estimate) << 20)) >> 20)) | I(min(low << 12, splat(1u)));
}

INLINE I nominal_exponent(U x, U y) {
  const I of_x = exponent_of(x), of_y = exponent_of(y);
  return min(of_x, of_y) == 0 ? splat(kAbsent) : of_x + of_y - kBias;
}

// Zero with the sum's sign, or the smallest normal number if the sum's top 24 bits are all ones.
INLINE U below_normal(I sum) {
  const I size = abs(sum), above = truncate(F(U(to_float(size >> 5)) & kExponent)) << 6;  // the next power of two
  return (U(sum) & kSign) | (U(U(above - size - 1) < U(above >> 24)) & kSmallestNormal);
}

template <bool Revised>
INLINE U finite_mad(U x, U y, U z, I nominal) {
  auto significand = [](U v) { return I((v & 0x7FFFFF) | kSmallestNormal); };
  const I top = max(nominal, exponent_of(z));
  const I product = shift_to_odd(product_to_odd(significand(x), significand(y)), top - nominal);
  const I addend = shift_to_odd(significand_of<24>(z) << (kMadPlaces - 23), top - exponent_of(z));
  const I sum = with_sign_of(x ^ y, product) + with_sign_of(z, addend), size = abs(sum);
  // Before the revision, a sum that carries twice loses one bit unnoticed.
  const I kept = Revised ? size : size & ~((size >> (kMadPlaces + 1)) & 2);
  const U result = nominal < 0 ? flush(z) : scale(U(to_float(kept)) | (U(sum) & kSign), top - (kBias + kMadPlaces));
  if constexpr (!Revised) return result;
  return result != 0 ? result : (nominal < 0) | (sum == 0) ? (x ^ y) & z & kSign : below_normal(sum);
}

template <bool Revised>
INLINE U with_specials(U finite, U x, U y, U z, I nominal) {
  const U largest = max(x & ~kSign, y & ~kSign), size_z = z & ~kSign, sign = (x ^ y) & kSign;
  const I endless = (largest >= kExponent) | (nominal >= 255);
  const I opposed = (size_z == kExponent) & ((z & kSign) != sign) & (Revised ? largest >= kExponent : endless);
  constexpr uint32_t kSignOfNan = Revised ? 0 : kSign;
  const I undefined = (largest > kExponent) | (endless & ((nominal == kAbsent) | opposed));
  const U defined = size_z > kExponent    ? (z & kSignOfNan) | kNan
                    : size_z == kExponent ? z
                    : endless             ? sign | kExponent
                                          : finite;
  return undefined ? (sign & kSignOfNan) | kNan : defined;
}

// Where the CPU's fused result is the chip's too. A sticky bit rounds correctly if only one term has it, and the sum
// neither cancels more than one bit nor carries twice.
INLINE I is_as_fused(U fused, U z, I nominal) {
  constexpr int kLowest = 32, kHighest = 250;  // biased exponents well inside the range
  const I of_z = exponent_of(z), of_sum = exponent_of(fused), top = max(nominal, of_z);
  const I z_is_whole = (of_z == 0) | (nominal - of_z < kMadPlaces - 23);  // clear of the sticky place
  const I ordinary = (min(max(top, splat(kLowest)), splat(kHighest)) == top) & (abs(of_sum - top) < 2);
  return (ordinary & z_is_whole) | (((of_z | of_sum) == 0) & (nominal < 0));
}

// Also where a product of 24 bits or fewer cancels, as in reducing an argument: then neither term loses a bit.
INLINE I cancels_exactly(U x, U y, U z, U fused, I nominal) {
  constexpr int kLowest = 64, kHighest = 250;  // so that the product's last bit is no denormal
  const I is_short = fma(F(x), F(y), -(F(x) * F(y))) == 0, is_near = abs(exponent_of(z) - nominal) < kMadPlaces - 23;
  return is_short & is_near & (nominal >= kLowest) & (nominal <= kHighest) & (exponent_of(fused) <= nominal);
}

INLINE U flush_to(U x, U zero) { return (x & kExponent) == 0 ? zero : x; }

// Out of line, so that it leaves the registers to the usual case.
template <bool Revised>
NOINLINE U mad_in_integers(U x, U y, U z) {
  const I nominal = nominal_exponent(x, y);
  const U finite = finite_mad<Revised>(x, y, z, nominal);
  const I largest = max(max(exponent_of(x), exponent_of(y)), max(exponent_of(z), nominal));
  return any(U(largest >= 255)) ? with_specials<Revised>(finite, x, y, z, nominal) : finite;
}

// x * y + z, nearly fused.
template <bool Revised>
INLINE U mad(U x, U y, U z) {
  if constexpr (kFuses) {
    const U fused = U(fma(F(x), F(y), F(z)));
    const I nominal = nominal_exponent(x, y), doubtful = ~is_as_fused(fused, z, nominal);
    if (LIKELY(!any(U(doubtful))) || !any(U(doubtful & ~cancels_exactly(x, y, z, fused, nominal)))) {
      return Revised ? flush_to(fused, (x ^ y) & z & kSign) : flush(fused);
    }
  }
  return mad_in_integers<Revised>(x, y, z);
}

// mad(1, a, b) is IEEE's sum, but for the sign of a zero or a NaN.
template <bool Revised>
INLINE U vector_sum(U a, U b) {
  const F sum = F(a) + F(b);
  const I may_underflow = Revised ? ((U(sum) & kExponent) == 0) & (((a | b) & kExponent) != 0) : I{};
  if (any(U((sum != sum) | may_underflow))) return mad<Revised>(splat(kOne), a, b);
  return Revised ? flush_to(U(sum), a & b & kSign) : flush(U(sum));
}

INLINE U to_integer(U x) {
  const I beyond = I(x & ~kSign) >= int32_t((kBias + 31) << 23);
  return beyond ? ~kSign + (x >> 31) : U(truncate(F(beyond ? U{} : x)));
}

}  // namespace
}  // namespace meshtwin
