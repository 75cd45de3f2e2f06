// A block's loads and stores. Outside its array, a load gives zeros and a store does nothing.
#pragma once

#include "formats.h"

namespace meshtwin {
namespace {

struct Register {
  Segment* data;
  int step;  // 0 for a constant

  INLINE const Segment& operator[](int i) const { return data[i * step]; }
  INLINE bool is(uint32_t word) const { return step == 0 && data->v[0][0] == word; }
};

// One slot of an array, and where a block's segments lie in it.
struct Walk {
  Packed array;
  int64_t slot, row, column, row_step, column_step;
  int count;

  INLINE bool holds(int64_t at_row, int64_t at_column) const {
    return uint64_t(at_row) < uint64_t(array.rows) && uint64_t(at_column) < uint64_t(array.panels * kTile);
  }
  INLINE bool is_inside() const {
    return holds(row, column) && holds(row + (count - 1) * row_step, column + (count - 1) * column_step);
  }
  INLINE uint8_t* at(int64_t at_row, int64_t at_column) const {
    return segment_at(array, slot, at_column >> 5, at_row);
  }
  // Between whole segments that are inside.
  INLINE int64_t stride() const {
    return count > 1 ? row_step * array.row_stride + (column_step >> 5) * array.panel_stride : 0;
  }
};

template <Format format>
INLINE uint32_t load_word(const uint8_t* segment, int lane) {
  if constexpr (format == Format::F32) return load<uint32_t>(segment + 4 * lane);
  if constexpr (format == Format::BF16) return uint32_t{load<uint16_t>(segment + 2 * lane)} << 16;
  const int8_t byte = int8_t(segment[format == Format::BF8 ? lane : lane % 16]);
  const float q = format == Format::BF8 ? byte : lane < 16 ? int8_t(uint8_t(byte) << 4) >> 4 : byte >> 4;
  const uint32_t exponent = segment[segment_bytes(format) - 2 + lane / 16];
  return q == 0 ? 0 : load<uint32_t>(&q) + ((exponent - (kBias + block_bits(format) - 1)) << 23);
}

template <Format format>
INLINE Segment load_or_zeros(const Walk& walk, int64_t row, int64_t column) {
  return walk.holds(row, column) ? load_segment(format, walk.at(row, column)) : Segment{};
}

template <Format format>
INLINE uint32_t word_or_zero(const Walk& walk, int64_t row, int64_t column) {
  return walk.holds(row, column) ? load_word<format>(walk.at(row, column), int(column & (kTile - 1))) : 0;
}

constexpr int32_t kNoOffsets[kTile] = {};

template <Format format>
INLINE Segment load_scattered(const Walk& walk, const Access& access, int64_t row, int64_t column,
                              const int32_t* more_rows = kNoOffsets, const int32_t* more_columns = kNoOffsets) {
  const int64_t down = access.row.factors[kLane], across = access.column.factors[kLane], pitch = access.pitch;
  uint32_t words[kTile];
  for (int lane = 0; lane < kTile; ++lane, row += down, column += across) {
    if (pitch && uint64_t(column) >= uint64_t(pitch)) {
      const int64_t rows = column / pitch - (column % pitch < 0);
      row += rows, column -= rows * pitch;
    }
    words[lane] = word_or_zero<format>(walk, row + more_rows[lane], column + more_columns[lane]);
  }
  return load<Segment>(words);
}

// `ahead` is how many bytes further the next turn of a loop will read, in an order that the CPU cannot foresee.
template <Format format>
NOINLINE void load_block(Segment* out, const Walk walk, const Access& access, int64_t ahead) {
  if (access.lanes == Access::Lanes::Segment && walk.is_inside()) {
    const uint8_t* from = walk.at(walk.row, walk.column);
    const int64_t stride = walk.stride();
    for (int i = 0; i < walk.count; ++i) {
      const uintptr_t next = reinterpret_cast<uintptr_t>(from + i * stride) + ahead;
      for (int byte = 0; byte < segment_bytes(format); byte += 64) {
        __builtin_prefetch(reinterpret_cast<void*>(next + byte), 0, 2);
      }
      out[i] = load_segment(format, from + i * stride);
    }
    return;
  }
  for (int i = 0; i < walk.count; ++i) {
    const int64_t row = walk.row + i * walk.row_step, column = walk.column + i * walk.column_step;
    if (access.lanes == Access::Lanes::Repeated) {
      const U word = splat(word_or_zero<format>(walk, row, column));
      out[i] = map([word](int) { return word; });
    } else if (access.lanes == Access::Lanes::Scattered) {
      out[i] = load_scattered<format>(walk, access, row, column);
    } else {
      const int lane = int(column & (kTile - 1));
      const Segment both[2] = {load_or_zeros<format>(walk, row, column),
                               lane ? load_or_zeros<format>(walk, row, column + kTile) : Segment{}};
      out[i] = load<Segment>(reinterpret_cast<const uint32_t*>(both) + lane);
    }
  }
}

template <Format format>
NOINLINE void store_block(const Segment* x, int step, const Walk walk) {
  if (walk.is_inside() && walk.column_step % kTile == 0) {
    uint8_t* to = walk.at(walk.row, walk.column);
    const int64_t stride = walk.stride();
    for (int i = 0; i < walk.count; ++i) store_segment(format, to + i * stride, x[i * step]);
    return;
  }
  for (int i = 0; i < walk.count; ++i) {
    const int64_t row = walk.row + i * walk.row_step, column = walk.column + i * walk.column_step;
    if (walk.holds(row, column)) store_segment(format, walk.at(row, column), x[i * step]);
  }
}

INLINE bool is_uniform(const Segment& x) {
  U differs{};
  UNROLL for (const U each : x.v) differs |= each ^ x.v[0][0];
  return !any(U(differs != 0));
}

template <Format format>
NOINLINE void load_indexed(Segment* out, const Walk walk, const Access& access, Register rows, Register columns) {
  for (int i = 0; i < walk.count; ++i) {
    const int64_t row = walk.row + i * walk.row_step, column = walk.column + i * walk.column_step;
    int32_t more_rows[kTile], more_columns[kTile];
    store(more_rows, rows[i]), store(more_columns, columns[i]);
    const bool in_one_piece = access.lanes == Access::Lanes::Segment && more_columns[0] % kTile == 0 &&
                              is_uniform(columns[i]) && is_uniform(rows[i]);
    out[i] = in_one_piece ? load_or_zeros<format>(walk, row + more_rows[0], column + more_columns[0])
                          : load_scattered<format>(walk, access, row, column, more_rows, more_columns);
  }
}

// In a 32-bit format each lane has a row of its own. In the others, all follow lane 0.
template <Format format>
NOINLINE void store_indexed(Register x, Register rows, const Walk walk) {
  for (int i = 0; i < walk.count; ++i) {
    const int64_t row = walk.row + i * walk.row_step, column = walk.column + i * walk.column_step;
    int32_t more[kTile], words[kTile];
    store(more, rows[i]), store(words, x[i]);
    if (format != Format::F32 || is_uniform(rows[i])) {
      if (walk.holds(row + more[0], column)) store_segment(format, walk.at(row + more[0], column), x[i]);
      continue;
    }
    for (int lane = 0; lane < kTile; ++lane) {
      if (walk.holds(row + more[lane], column)) store(walk.at(row + more[lane], column) + 4 * lane, words[lane]);
    }
  }
}

// In the order of Format. Integers are words, as float32 is.
#define BY_FORMAT(name, function)                                                                     \
  constexpr decltype(&function<Format::F32>) name[] = {function<Format::F32>, function<Format::BF16>, \
                                                       function<Format::BF8>, function<Format::BF4>,  \
                                                       function<Format::F32>}
BY_FORMAT(kLoads, load_block);
BY_FORMAT(kStores, store_block);
BY_FORMAT(kIndexedLoads, load_indexed);
BY_FORMAT(kIndexedStores, store_indexed);
#undef BY_FORMAT

}  // namespace
}  // namespace meshtwin
