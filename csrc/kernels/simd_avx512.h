// The operations of simd_plain.h in AVX-512.
#pragma once

namespace meshtwin {
namespace {

constexpr int kRoundDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

#ifdef __FMA__
constexpr bool kFuses = true;
#else
constexpr bool kFuses = false;  // portable intrinsics
#endif

INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(U x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)) != 0; }
INLINE I floor_to_int(F x) { return I(_mm512_cvt_roundps_epi32(x, kRoundDown)); }
INLINE Bytes saturating_sub(Bytes a, Bytes b) { return Bytes(_mm512_subs_epu8(__m512i(a), __m512i(b))); }
INLINE U join_halves(U low, U high) { return (low >> 16) | (high & 0xFFFF0000); }

INLINE I spread_max(I x) {
  x = max(x, I(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0x4E)));
  x = max(x, I(_mm512_shuffle_i32x4(__m512i(x), __m512i(x), 0xB1)));
  x = max(x, I(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_BADC)));
  return max(x, I(_mm512_shuffle_epi32(__m512i(x), _MM_PERM_CDAB)));
}

INLINE I load_bytes(const uint8_t* from) { return I(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(uint8_t* to, I x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }
INLINE U load_halves(const uint8_t* from) { return U(_mm512_cvtepu16_epi32(load<__m256i>(from))) << 16; }
INLINE void store_halves(uint8_t* to, U x) { store(to, _mm512_cvtepi32_epi16(__m512i(x >> 16))); }

}  // namespace
}  // namespace meshtwin
