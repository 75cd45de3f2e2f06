// The operations of simd.h for baseline x86-64. This file defines their meaning for every instruction set.
#pragma once

namespace meshtwin {
namespace {

// a * b + c. Every use gives the same result whether or not the product is rounded first, or asks this first.
constexpr bool kFuses = false;
INLINE F fma(F a, F b, F c) { return a * b + c; }

// The same, rounded toward +infinity if the instruction can say so.
constexpr bool kRoundsUp = false;
INLINE F fma_up(F a, F b, F c) { return fma(a, b, c); }

// The larger of the magnitudes. `so_far` is not negative. A NaN may be passed over.
INLINE F larger_magnitude(F so_far, F x) { return _mm_max_ps(so_far, F(U(x) & 0x7FFFFFFF)); }

// Whether a lane is not 0.
INLINE bool any(U x) { return _mm_movemask_epi8(__m128i(x == 0)) != 0xFFFF; }

INLINE I floor_to_int(F x) {
  I toward_zero = truncate(x);
  return toward_zero + (to_float(toward_zero) > x);
}

INLINE Bytes saturating_sub(Bytes a, Bytes b) { return Bytes(_mm_subs_epu8(__m128i(a), __m128i(b))); }

// (x & mask) | bits.
INLINE U and_or(U x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }

// The top half of each lane of `low`, below the top half of that of `high`.
INLINE U join_halves(U low, U high) { return (low >> 16) | (high & 0xFFFF0000); }

// The largest lane, in every lane.
INLINE I spread_max(I x) {
  x = max(x, I(_mm_shuffle_epi32(__m128i(x), 0x4E)));
  return max(x, I(_mm_shuffle_epi32(__m128i(x), 0xB1)));
}

// Signed bytes, one to a lane.
INLINE I load_bytes(const uint8_t* from) {
  __m128i x = _mm_cvtsi32_si128(load<int32_t>(from));
  x = _mm_unpacklo_epi8(x, x);
  return I(_mm_unpacklo_epi16(x, x)) >> 24;
}

// Lanes within -128..127, as bytes.
INLINE void store_bytes(uint8_t* to, I x) {
  __m128i words = _mm_packs_epi32(__m128i(x), __m128i(x));
  store(to, _mm_cvtsi128_si32(_mm_packs_epi16(words, words)));
}

// Half words, as the top halves of lanes.
INLINE U load_halves(const uint8_t* from) {
  return U(_mm_unpacklo_epi16(__m128i{}, _mm_cvtsi64_si128(load<int64_t>(from))));
}

INLINE void store_halves(uint8_t* to, U x) {
  __m128i top = __m128i(I(x) >> 16);
  store(to, _mm_cvtsi128_si64(_mm_packs_epi32(top, top)));
}

}  // namespace
}  // namespace meshtwin
