// Vectors of the native width, and the few operations that an instruction set does better than plain code.
//
// Everything under kernels/ has internal linkage and calls no library templates. The linker could otherwise keep the
// AVX-512 copy of a shared function for every CPU.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define ALWAYS_INLINE __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(condition, true)
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace meshtwin {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using F = float __attribute__((vector_size(kLanes * 4)));
using I = int32_t __attribute__((vector_size(kLanes * 4)));
using U = uint32_t __attribute__((vector_size(kLanes * 4)));  // mostly float32 bit patterns
using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}

INLINE F splat(float x) { return x - F{}; }
INLINE I splat(int32_t x) { return x + I{}; }
INLINE U splat(uint32_t x) { return x + U{}; }
INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
INLINE I truncate(F x) { return __builtin_convertvector(x, I); }
INLINE I abs(I x) { return x < 0 ? -x : x; }

// Has the compiler compute `x` here and hold it in a register, where it would regroup the work and spill it.
template <class Vector>
INLINE void keep(Vector& x) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+v"(x));
#endif
}

// A constant that the compiler loads once for all its uses nearby, where it would load it for each.
INLINE F shared(float value) {
  F x = splat(value);
#ifdef __FMA__
  asm("" : "+v"(x));
#endif
  return x;
}

// Has the compiler read memory again from here on, where it would hold values for which the registers have no room.
INLINE void reload() { asm volatile("" ::: "memory"); }

// So many bytes, that far past `from`. They need not exist.
template <int Count>
INLINE void prefetch(const uint8_t* from, int64_t ahead) {
  constexpr int kCacheLine = 64;
  _Pragma("GCC unroll 4") for (int i = 0; i < Count; i += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + ahead + i));
  }
}

}  // namespace
}  // namespace meshtwin

#if defined(__AVX512F__)
#include "simd_avx512.h"
#elif defined(__AVX2__)
#include "simd_avx2.h"
#elif defined(__aarch64__)
#include "simd_neon.h"
#else
#include "simd_plain.h"
#endif

namespace meshtwin {
namespace {

// sum += a * b, here and in the same register. With only 16, the compiler would overwrite a factor and copy it back.
INLINE void accumulate(F& sum, F a, F b) {
#if defined(__FMA__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum), keep(sum);
#endif
}

// Byte g of each lane is the exponent field of words[g].
INLINE Bytes exponent_bytes(const U (&words)[4]) {
  const U even = join_halves(words[0], words[2]), odd = join_halves(words[1], words[3]);
  return Bytes(((even >> 7) & 0x00FF00FF) | ((odd + odd) & 0xFF00FF00));
}

// `Half` lanes from each of a and b in turn: the first of every two such runs, or the second.
template <int Half, int Second, int... Lane>
INLINE U interleave(U a, U b, std::integer_sequence<int, Lane...>) {
  return U{(Lane & Half ? b : a)[(Lane & ~Half) + Second * Half]...};
}

// A square of kLanes vectors.
template <int Half = kLanes / 2>
INLINE void transpose(U* rows) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Half) continue;
    const U a = rows[i], b = rows[i + Half];
    rows[i] = interleave<Half, 0>(a, b, lanes), rows[i + Half] = interleave<Half, 1>(a, b, lanes);
  }
  if constexpr (Half > 1) transpose<Half / 2>(rows);
}

// While one lives, this thread reads and writes denormals as zero, and rounds to nearest.
class FlushDenormals {
 public:
#if defined(__SSE2__)
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(0x9FC0); }
  ~FlushDenormals() { _mm_setcsr(uint32_t(saved_)); }
#elif defined(__aarch64__)
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24) : "memory");
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#else
#error "meshtwin's core supports x86-64 and 64-bit Arm"
#endif

 private:
  uint64_t saved_;
};

}  // namespace
}  // namespace meshtwin
