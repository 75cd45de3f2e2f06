// The operations of simd_plain.h in AVX2.
#pragma once

namespace meshtwin {
namespace {

constexpr bool kFuses = true, kRoundsUp = false;
INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
INLINE F fma_up(F a, F b, F c) { return fma(a, b, c); }
INLINE F larger_magnitude(F so_far, F x) { return F(max(I(so_far), I(x) & 0x7FFFFFFF)); }
INLINE bool any(U x) { return !_mm256_testz_si256(__m256i(x), __m256i(x)); }
INLINE I floor_to_int(F x) { return truncate(_mm256_floor_ps(x)); }
INLINE Bytes saturating_sub(Bytes a, Bytes b) { return Bytes(_mm256_subs_epu8(__m256i(a), __m256i(b))); }
INLINE U and_or(U x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }
INLINE U join_halves(U low, U high) { return U(_mm256_blend_epi16(__m256i(low >> 16), __m256i(high), 0xAA)); }

INLINE I spread_max(I x) {
  x = max(x, I(_mm256_permute4x64_epi64(__m256i(x), 0x4E)));
  x = max(x, I(_mm256_shuffle_epi32(__m256i(x), 0x4E)));
  return max(x, I(_mm256_shuffle_epi32(__m256i(x), 0xB1)));
}

INLINE __m128i narrow_to_words(I x) {
  return _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}

INLINE I load_bytes(const uint8_t* from) { return I(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }
INLINE void store_bytes(uint8_t* to, I x) {
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(narrow_to_words(x), __m128i{})));
}

INLINE U load_halves(const uint8_t* from) {
  const U pairs = U{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;  // 0x80 picks a zero
  return U(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(pairs)));
}

INLINE void store_halves(uint8_t* to, U x) { store(to, narrow_to_words(I(x) >> 16)); }

}  // namespace
}  // namespace meshtwin
