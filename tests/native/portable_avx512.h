// Lets the AVX-512 kernels compile for any x86-64 CPU, with SIMDe's portable version of each intrinsic.
#include <emmintrin.h>

#include <cmath>
#include <cstdio>
#include <vector>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Those that SIMDe 0.7 lacks.
enum { _MM_FROUND_NO_EXC = 8, _MM_PERM_BADC = 0x4E, _MM_PERM_CDAB = 0xB1 };
using Words = int32_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));
using Chars = int8_t __attribute__((vector_size(16)));

inline __m512i floor_each(__m512 x) {
  Words floors;
  for (int i = 0; i < 16; ++i) floors[i] = int32_t(std::floor(x[i]));
  return __m512i(floors);
}

inline __m512i shuffle_each_quarter(__m512i x, int order) {
  Words result;
  for (int i = 0; i < 16; ++i) result[i] = Words(x)[i / 4 * 4 + (order >> i % 4 * 2 & 3)];
  return __m512i(result);
}

#define _mm512_cvt_roundps_epi32(x, mode) floor_each(x)
#define _mm512_shuffle_epi32(x, order) shuffle_each_quarter(x, order)
#define _mm512_cvtepi8_epi32(x) __m512i(__builtin_convertvector(Chars(x), Words))
#define _mm512_cvtepi32_epi8(x) __m128i(__builtin_convertvector(Words(x), Chars))
#define _mm512_cvtepu16_epi32(x) __m512i(__builtin_convertvector(Halves(x), Words))
#define _mm512_cvtepi32_epi16(x) __m256i(__builtin_convertvector(Words(x), Halves))

#define __AVX512F__ 1
#define _IMMINTRIN_H_INCLUDED
#define volatile(...) ("")  // no register holds such a vector here
