// What every kernel is given, and how it reads a packed array. backends/formats.py describes the bytes.
//
// Defines: TEAM, the number of warps that share a task.
#pragma once

#ifdef EMULATED
#include "emulated_warp.h"
#else
#include "warp.h"
#endif

typedef unsigned char Byte;
typedef long long Offset;

enum { F32, BF16, BF8, BF4 };

struct Array {
  const Byte* data;
  Offset slot_stride, panel_stride, row_stride;

  INLINE const Byte* segment(int slot, int panel, Offset row) const {
    return data + slot * slot_stride + panel * panel_stride + row * row_stride;
  }
};

// problem.py has the same fields, in the same order.
struct Problem {
  Array a, w, carry;
  u32* sums;            // [job, place among the panels, batch, row, 32]: the register in float32, or kStray
  const int* jobs;      // [job, 4]: the slots of out, a, w and the bias
  const int* order;     // [job, slices]
  const int* spans;     // [job, 2]
  const int* panels;    // those to compute, or null for all
  const int* turns;     // for each panel, how far on in the order it starts; or null
  const int* met;       // [slices]: whether any job meets it
  u32* fragments;       // A, as the tensor cores take it
  int* row_exponents;   // [slot and batch of A, row with padding, 2]: the largest and the smallest
  Byte* w_tops;         // see `kept_top`
  const u32* identity;  // [16, 32]: see `multiply`
  int job_count, a_batches, w_batches, rows, panel_count, k;
  int w_rows;  // of one matrix, as it is stored
  int block_tiles, slices, slice_blocks, l1_acc, has_bias, accumulator_bug;
  int partial_bits;  // of the block format in which partial sums rest, or 0
  int knows_w;       // whether `w_tops` has been filled

  INLINE int k_tiles() const { return (k + 31) / 32; }
  INLINE int batches() const { return max(a_batches, w_batches); }
};

// A sum that lies outside the kernel's window, and is left to the Triton kernel. No register holds this NaN.
constexpr u32 kStray = 0xFFFFFFFF;

constexpr u32 kExponent = 0x7F800000;
constexpr int kBias = 127;

// Added to a float's bits, this multiplies it by 2^n.
INLINE constexpr u32 binades(int n) { return u32(n) << 23; }
INLINE constexpr u32 both(int half) { return (u32(half) & 0xFFFF) * 0x10001u; }
INLINE int field_of(float x) { return as_bits(x) >> 23 & 255; }
INLINE float power_of_two(int n) { return as_float(binades(kBias + n)); }
// Two floats as bfloat16, which must hold them.
INLINE u32 pair_of(float low, float high) { return bytes(as_bits(low), as_bits(high), 0x7632); }

INLINE constexpr int bytes_of(int format) {
  return format == F32 ? 128 : format == BF16 ? 64 : format == BF8 ? 34 : 18;
}
// After the point, in a block's integers.
INLINE constexpr int places_of(int format) { return format == BF8 ? 6 : format == BF4 ? 2 : 0; }

// What the matrix unit reads of a stored value: at most 11 bits, and no denormal.
template <int Format>
INLINE float value_at(const Byte* segment, int column) {
  float x;
  if (Format == F32) {
    x = as_float(load<u32>(segment + 4 * column) & 0xFFFFE000);
  } else if (Format == BF16) {
    x = as_float(u32(load<unsigned short>(segment + 2 * column)) << 16);
  } else {
    const int q = Format == BF8 ? (signed char)segment[column]
                                : (signed char)(segment[column % 16] << (column < 16 ? 4 : 0)) >> 4;
    x = q * power_of_two(-places_of(Format)) * as_float(binades(segment[bytes_of(Format) - 2 + column / 16]));
  }
  return as_bits(x) & kExponent ? x : 0;
}

// A thread block is one team, or four warps that each work alone.
constexpr int kWarps = TEAM > 1 ? TEAM : 4, kTeams = kWarps / TEAM;

INLINE int member() { return warp_in_block() % TEAM; }
INLINE int team_in_block() { return warp_in_block() / TEAM; }
INLINE int team_number() { return block_number() * kTeams + team_in_block(); }
INLINE void team_sync() { TEAM > 1 ? block_sync() : warp_sync(); }

INLINE int team_max(int x) {
  x = warp_max(x);
  if (TEAM == 1) return x;
  SHARED int all[TEAM];
  if (lane() == 0) all[member()] = x;
  block_sync();
  x = warp_max(all[lane() % TEAM]);
  block_sync();
  return x;
}

// The exponents of the largest and the smallest value but zero.
struct Exponents {
  int top, bottom;
};

// Gathers Exponents, from two bfloat16 at a time.
struct Extremes {
  u32 largest = 0, below_smallest = ~0u;

  // Subtracting one takes a zero round to the far end, out of the way.
  INLINE void take(u32 pair) {
    pair &= both(0x7FFF);
    largest = max2(largest, pair), below_smallest = add_min2(pair, ~0u, below_smallest);
  }

  // Values may lie `places` binades below what was taken. Zeros alone count as ones.
  INLINE Exponents of_team(int places = 0) const { return over(team_max, places); }

  template <class Max>
  INLINE Exponents over(Max lanes_max, int places = 0) const {
    const int top = lanes_max(max(int(largest & 0xFFFF), int(largest >> 16)));
    const int bottom = 1 - lanes_max(-min(int(below_smallest & 0xFFFF), int(below_smallest >> 16)));
    return top ? Exponents{(top >> 7) - kBias, (bottom >> 7) - kBias - places} : Exponents{0, 0};
  }
};
