// The operations of simd_plain.h in AVX-512.
#pragma once

namespace meshtwin {
namespace {

constexpr int kRoundDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }

#ifdef __FMA__
constexpr bool kFuses = true, kRoundsUp = true;
INLINE F fma_up(F a, F b, F c) { return _mm512_fmadd_round_ps(a, b, c, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC); }
INLINE F larger_magnitude(F so_far, F x) { return _mm512_range_ps(so_far, x, 0b1011); }
#else  // portable intrinsics
constexpr bool kFuses = false, kRoundsUp = false;
INLINE F fma_up(F a, F b, F c) { return fma(a, b, c); }
INLINE F larger_magnitude(F so_far, F x) { return F(max(I(so_far), I(x) & 0x7FFFFFFF)); }
#endif

INLINE bool any(U x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)) != 0; }
INLINE I floor_to_int(F x) { return I(_mm512_cvt_roundps_epi32(x, kRoundDown)); }
INLINE Bytes saturating_sub(Bytes a, Bytes b) { return Bytes(_mm512_subs_epu8(__m512i(a), __m512i(b))); }
INLINE U join_halves(U low, U high) { return (low >> 16) | (high & 0xFFFF0000); }

INLINE U and_or(U x, uint32_t mask, uint32_t bits) {
  return U(_mm512_ternarylogic_epi32(__m512i(x), __m512i(splat(mask)), __m512i(splat(bits)), 0xEA));
}

INLINE I spread_max(I x) {
  x = max(x, I(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0x4E)));
  x = max(x, I(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0xB1)));
  x = max(x, I(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_BADC)));
  return max(x, I(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_CDAB)));
}

INLINE I load_bytes(const uint8_t* from) { return I(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(uint8_t* to, I x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

INLINE U load_halves(const uint8_t* from) {
  const U places = U{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return U(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, __m512i(places), _mm512_castsi256_si512(load<__m256i>(from))));
}

INLINE void store_halves(uint8_t* to, U x) { store(to, _mm512_cvtepi32_epi16(__m512i(x >> 16))); }

}  // namespace
}  // namespace meshtwin
