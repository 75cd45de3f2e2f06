// A task's panel of W, a tile at a time.
//
// Defines: W_FORMAT and W_LAYOUT. A kernel decodes WHOLE_TILES by words, and anything else a value at a time.
#pragma once

#include "blocks.h"

enum { WHOLE_TILES, ROWS, TRANSPOSED };  // the first are aligned to 16 bytes, and not of float32

constexpr int kWBytes = bytes_of(W_FORMAT);
// Two rows of a block format are a whole number of words: so many of integers for each, and one of exponents.
constexpr int kRowWords = W_FORMAT == BF8 ? 8 : 4;

struct Weights {
  const Byte* tile;
  Offset stride;
  int rows, columns;  // of the matrix, from this tile on

  INLINE Weights(const Problem& p, const Task& task, int first_tile) : rows(p.k), columns(p.w_rows - 32 * task.panel) {
    const Offset row = Offset(task.batch % p.w_batches) * p.w_rows;
    tile = W_LAYOUT == TRANSPOSED ? p.w.segment(task.slots[2], 0, row + 32 * task.panel)
                                  : p.w.segment(task.slots[2], task.panel, row);
    stride = W_LAYOUT == TRANSPOSED ? p.w.panel_stride : 32 * kWBytes;
    next(first_tile);
  }

  INLINE void next(int tiles = 1) { tile += tiles * stride, rows -= 32 * tiles; }

  // Zero outside the matrix, and with the 10 bits that the phases read.
  INLINE float at(int row, int column) const {
    if (row >= rows || (W_LAYOUT == TRANSPOSED && column >= columns)) return 0;
    const float w = W_LAYOUT == TRANSPOSED ? value_at<W_FORMAT>(tile + column * kWBytes, row)
                                           : value_at<W_FORMAT>(tile + row * kWBytes, column);
    return W_FORMAT == F32 ? as_float(as_bits(w) & 0xFFFFC000) : w;
  }

  // Asks for a tile that this warp will need a little later.
  INLINE void prefetch_ahead(int block_tiles) const {
    const int ahead = 32 * (TEAM > 1 ? TEAM * block_tiles : 3) + lane();
    if (W_LAYOUT != TRANSPOSED && ahead < rows) prefetch(tile + ahead * kWBytes);
  }

  // Both bytes, of the row that has this lane's number.
  static INLINE u32 block_exponents(const Byte* tile) {
    return load<unsigned short>(tile + ((lane() + 1) * kWBytes - 2));
  }

  // Each lane takes a share of the tile. In a block format, the shared exponents are enough.
  INLINE void measure(Extremes& extremes) const {
    if (W_LAYOUT != WHOLE_TILES) {
      ROLLED for (int row = 0; row < 32; ++row) extremes.take(as_bits(at(row, lane())) >> 16);
    } else if (W_FORMAT == BF16) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint4 eight = load<uint4>(tile + 16 * lane() + 512 * i);
        extremes.take(eight.x), extremes.take(eight.y), extremes.take(eight.z), extremes.take(eight.w);
      }
    } else {
      extremes.take(bytes(block_exponents(tile), 0, 0x4140) << 7);
    }
  }

  static INLINE Exponents exponents(const Extremes& extremes) {
    return extremes.of_team(W_LAYOUT == WHOLE_TILES ? places_of(W_FORMAT) : 0);
  }
};
