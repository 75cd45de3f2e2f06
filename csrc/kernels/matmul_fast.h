// `fast` numerics: the operands that the matrix unit would read, summed by plain float32 FMAs.
#pragma once

#include "matmul_operands.h"

namespace meshtwin {
namespace {

template <int Rows, int Vectors>
NOINLINE void fast_patch(const float* a, const F* w, U* d) {
  F sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = F(d[r * kVectors + v]);
  _Pragma("GCC unroll 8") for (int k = 0; k < kTile; ++k) {
    UNROLL for (int r = 0; r < Rows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
          fma(splat(a[r * kTile + k]), w[k * kVectors + v], sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v) d[r * kVectors + v] = U(sums[r][v]);
}

// As many rows at a time as fill the vector registers, and then what is left over.
template <int Rows = kRegisters == 32 ? 12 : 6>
INLINE void fast_rows(const float (*a)[kTile], int rows, const F* w, Segment* registers) {
  constexpr int kAcross = Rows > 2 || kVectors < 4 ? 2 : 4;
  int row = 0;
  for (; row + Rows <= rows; row += Rows) {
    for (int v = 0; v < kVectors; v += kAcross) fast_patch<Rows, kAcross>(a[row], w + v, registers[row].v + v);
  }
  if constexpr (Rows > 1)
    fast_rows<(Rows > 6 ? Rows - 4 : Rows > 2 ? Rows - 2 : 1)>(a + row, rows - row, w, registers + row);
}

// One row uses each weight once, so it takes them straight from their bytes. It is bound by memory, and
// prefetches as it goes: a whole tile at once would stall it.
template <Format format, bool OnlyHigh>
NOINLINE void fast_row(const float* a, const uint8_t* from, int64_t ahead, Segment& d) {
  F sums[2][kVectors] = {};
  _Pragma("GCC unroll 2") for (int pair = 0; pair < kTile; pair += 2) {
    prefetch<2 * segment_bytes(format)>(from + pair * segment_bytes(format), ahead);
    UNROLL for (int k = pair; k < pair + 2; ++k) {
      const uint8_t* segment = from + k * segment_bytes(format);
      UNROLL for (int i = 0; i < kVectors; ++i) {
        F factor = splat(a[k]), weights;
        if constexpr (is_block(format)) {
          factor *= block_scale<format>(segment, i);
          weights = to_float(load_integers(format, segment, i));
        } else {
          weights = load_weights<format>(segment, i);
        }
        sums[k - pair][i] = fma(factor, OnlyHigh ? high_part<format>(weights) : weights, sums[k - pair][i]);
      }
    }
  }
  UNROLL for (int i = 0; i < kVectors; ++i) d.v[i] = U(F(d.v[i]) + (sums[0][i] + sums[1][i]));
}

// a @ w, or a @ the high part of w.
template <Format format, bool OnlyHigh>
NOINLINE void fast_tile(const float (*a)[kTile], int rows, const uint8_t* from, WTile& tile, Segment* registers) {
  if (rows == 1) return fast_row<format, OnlyHigh>(a[0], from, 0, registers[0]);
  for (int k = 0; k < kTile; ++k) {
    UNROLL for (int i = 0; i < kVectors; ++i) {
      const F weights = load_weights<format>(from + k * segment_bytes(format), i);
      tile.high[k][i] = OnlyHigh ? high_part<format>(weights) : weights;
    }
  }
  fast_rows(a, rows, tile.high[0], registers);
}

}  // namespace
}  // namespace meshtwin
