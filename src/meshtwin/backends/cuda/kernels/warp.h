// The instructions that the kernels need, on an NVIDIA GPU from Hopper on. emulated_warp.h has the same for a CPU.
#pragma once

typedef unsigned int u32;
#define INLINE __device__ __forceinline__
#define KERNEL(name, threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void name
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp_in_block() { return threadIdx.x / 32; }
INLINE int block_number() { return blockIdx.x; }

INLINE void warp_sync() { __syncwarp(); }
INLINE void block_sync() { __syncthreads(); }
INLINE int warp_max(int x) { return __reduce_max_sync(~0u, x); }
INLINE int from_lane(int x, int source) { return __shfl_sync(~0u, x, source); }
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// A load that must be aligned to its size.
template <class Word>
INLINE Word load(const void* address) {
  return *(const Word*)address;
}

INLINE float as_float(u32 x) { return __uint_as_float(x); }
INLINE u32 as_bits(float x) { return __float_as_uint(x); }
INLINE float add_down(float a, float b) { return __fadd_rd(a, b); }
INLINE float fma_down(float a, float b, float c) { return __fmaf_rd(a, b, c); }
INLINE float fma_to_zero(float a, float b, float c) { return __fmaf_rz(a, b, c); }
INLINE int floor_to_int(float x) { return __float2int_rd(x); }

// One of the two low bytes, signed. Written so, it takes one instruction and no shift.
INLINE float byte_as_float(u32 pair, int index) {
  float x[2];
  asm("{.reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %2; cvt.rn.f32.s8 %0, a; cvt.rn.f32.s8 %1, b;}"
      : "=f"(x[0]), "=f"(x[1])
      : "r"(pair));
  return x[index];
}

// With ties to even.
INLINE float nearest_bfloat16(float x) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return as_float(pair);
}

// (x & mask) | set in one instruction, which the compiler does not find for two constants.
INLINE u32 and_or(u32 x, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(set));
  return x;
}

// Each nibble of `picks` chooses a byte of b:a; with its top bit set, that byte's sign.
INLINE u32 bytes(u32 a, u32 b, u32 picks) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(picks));
  return a;
}

// On two bfloat16.
INLINE u32 fma2(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// On two int16: max(a, b), and max(a + b, 0). On two uint16: min(a + b, c).
INLINE u32 max2(u32 a, u32 b) { return __vmaxs2(a, b); }
INLINE u32 add_or_zero2(u32 a, u32 b) { return __viaddmax_s16x2(a, b, 0); }
INLINE u32 add_min2(u32 a, u32 b, u32 c) { return __viaddmin_u16x2(a, b, c); }

// d = a @ b + c for 16 x 16 x 8, and d = a @ b for 16 x 8 x 8, in bfloat16 with float32 sums.
INLINE void mma16(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, const float (&c)[4]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]));
}
INLINE void mma8(float (&d)[4], u32 a0, u32 a1, u32 b0) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a0), "r"(a1), "r"(b0), "f"(0.0f));
}
