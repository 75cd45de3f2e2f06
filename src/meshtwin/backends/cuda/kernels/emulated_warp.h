// warp.h for a CPU. It includes no library header, since every variant of a kernel is compiled on its own.
#pragma once

#include "emulator.h"

struct uint2 {
  u32 x, y;
};
struct uint4 {
  u32 x, y, z, w;
};
#define INLINE inline
#define KERNEL(name, threads, blocks)                                                              \
  static void name(Problem);                                                                       \
  extern "C" EXPORTED void emulate_##name(const void* problem) { name(*(const Problem*)problem); } \
  static void name
#define SHARED static
#define UNROLL
#define ROLLED
#define fmaf __builtin_fmaf
#define fabsf __builtin_fabsf

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }

inline int lane() { return emulator::thread % 32; }
inline int warp_in_block() { return emulator::thread / 32; }
inline int block_number() { return emulator::block; }

inline void warp_sync() { emulator::wait(emulator::kForWarp); }
inline void block_sync() { emulator::wait(emulator::kForBlock); }
inline void prefetch(const void*) {}

static int from_lane(int x, int source) {
  static int all[32];
  all[lane()] = x, warp_sync();
  x = all[source], warp_sync();
  return x;
}

static int warp_max(int x) {
  static int all[32];
  all[lane()] = x, warp_sync();
  for (const int each : all) x = max(x, each);
  warp_sync();
  return x;
}

template <class Word>
inline Word load(const void* address) {
  if ((unsigned long long)address % sizeof(Word)) emulator::fault = "a load is not aligned";
  return *(const Word*)address;
}

// A product is exact in a double, and `lost` is what the sum lacks of the exact one.
static float fma_down(float a, float b, float c) {
  const double product = double(a) * b, sum = product + c, of_c = sum - product;
  const double lost = (product - (sum - of_c)) + (c - of_c);
  const float nearest = float(sum);
  const bool above = nearest > sum || (nearest == sum && lost < 0);
  return above ? as_float(as_bits(nearest) + (as_bits(nearest) >> 31 ? 1 : -1)) : nearest;
}
inline float add_down(float a, float b) { return fma_down(a, 1, b); }
inline float fma_to_zero(float a, float b, float c) {
  return fmaf(a, b, c) < 0 ? -fma_down(-a, b, -c) : fma_down(a, b, c);
}
inline int floor_to_int(float x) { return int(__builtin_floorf(x)); }
inline float byte_as_float(u32 pair, int index) { return (signed char)(pair >> 8 * index); }

inline float nearest_bfloat16(float x) { return as_float((as_bits(x) + 0x7FFF + (as_bits(x) >> 16 & 1)) & 0xFFFF0000); }
inline u32 and_or(u32 x, u32 mask, u32 set) { return (x & mask) | set; }

static u32 bytes(u32 a, u32 b, u32 picks) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const unsigned char byte = (picks & 4 ? b : a) >> 8 * (picks & 3);
    result |= u32(picks & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

inline u32 halves(int low, int high) { return (low & 0xFFFF) | u32(high) << 16; }

static u32 fma2(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    const auto value = [&](u32 x) { return as_float(x >> shift << 16); };
    return as_bits(nearest_bfloat16(fmaf(value(a), value(b), value(c)))) >> 16;
  };
  return halves(half(0), half(16));
}
inline u32 max2(u32 a, u32 b) { return halves(max(short(a), short(b)), max(short(a >> 16), short(b >> 16))); }
inline u32 add_or_zero2(u32 a, u32 b) { return max2(halves(a + b, (a >> 16) + (b >> 16)), 0); }
inline u32 add_min2(u32 a, u32 b, u32 c) {
  return halves(min((a + b) & 0xFFFF, c & 0xFFFF), min(((a >> 16) + (b >> 16)) & 0xFFFF, c >> 16));
}

inline void mma16(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, const float (&c)[4]) {
  emulator::Fragments& own = emulator::fragments[lane()];
  own = {{a0, a1, a2, a3}, {b0, b1}, {c[0], c[1], c[2], c[3]}};
  emulator::wait(emulator::kForTensorCore);
  for (int i = 0; i < 4; ++i) d[i] = own.c[i];
}
inline void mma8(float (&d)[4], u32 a0, u32 a1, u32 b0) { mma16(d, a0, a1, 0, 0, b0, 0, {}); }
