// Between PyTorch's dense tensors and packed buffers, a tile at a time.
#pragma once

#include "formats.h"

namespace meshtwin {
namespace {

INLINE int64_t tiles_in(int64_t size) { return (size + kTile - 1) / kTile; }

// Reads a tile whose rows are not contiguous, or not 32 wide. Columns go first, as a transposed source has them.
template <class Word>
NOINLINE void gather_tile(Segment* tile, const uint8_t* const* rows, int row_count, int columns, int64_t stride,
                          uint32_t pad_bits) {
  auto put = [tile](int row, int column, uint32_t bits) { tile[row].v[column / kLanes][column % kLanes] = bits; };
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < row_count; ++row) {
      put(row, column, uint32_t{load<Word>(rows[row] + column * stride)} << (32 - 8 * sizeof(Word)));
    }
  }
  for (int row = 0; row < row_count; ++row) {
    for (int column = columns; column < kTile; ++column) put(row, column, pad_bits);
  }
}

void encode(const EncodeCall& call, int64_t begin, int64_t end) {
  const Packed out = call.out;
  const Dense source = call.source;
  const int64_t row_tiles = tiles_in(out.rows), stride = source.strides[4], matrix_rows = source.shape[3];
  const bool contiguous = stride == segment_bytes(source.format) / kTile;
  for (int64_t unit = begin; unit < end; ++unit) {
    // Consecutive units follow the source's memory.
    const int64_t slot = unit / (row_tiles * out.panels), tile = unit % (row_tiles * out.panels);
    const int64_t panel = contiguous ? tile % out.panels : tile / row_tiles;
    const int64_t first_row = (contiguous ? tile / out.panels : tile % row_tiles) * kTile;
    const int row_count = int(min<int64_t>(kTile, out.rows - first_row));
    const int columns = int(min<int64_t>(kTile, source.shape[4] - panel * kTile));

    const int64_t pick = call.picks[slot];
    const uint8_t* corner = source.data + pick / source.shape[1] * source.strides[0] +
                            pick % source.shape[1] * source.strides[1] + panel * kTile * stride;
    const uint8_t* rows[kTile];
    for (int64_t i = 0, batch = first_row / matrix_rows, row = first_row % matrix_rows; i < row_count; ++i) {
      rows[i] = corner + batch * source.strides[2] + row * source.strides[3];
      if (++row == matrix_rows) row = 0, ++batch;
    }

    Segment values[kTile];
    if (contiguous && columns == kTile) {
      for (int i = 0; i < row_count; ++i) values[i] = load_segment(source.format, rows[i]);
    } else {
      auto gather = is_word(source.format) ? gather_tile<uint32_t> : gather_tile<uint16_t>;
      gather(values, rows, row_count, columns, stride, call.pad_bits);
    }
    for (int i = 0; i < row_count; ++i) {
      round_into(out.format, segment_at(out, slot, panel, first_row + i), values[i], source.format, call.rounding);
    }
  }
}

void decode(const DecodeCall& call, int64_t begin, int64_t end) {
  const Packed packed = call.packed;
  const Dense out = call.out;
  const int64_t row_tiles = tiles_in(packed.rows), word = out.strides[4];
  for (int64_t unit = begin; unit < end; ++unit) {
    const int64_t panel = unit % packed.panels, part = unit / packed.panels / row_tiles;
    const int64_t first_row = unit / packed.panels % row_tiles * kTile;
    const int64_t columns = min<int64_t>(kTile, out.shape[4] - panel * kTile);
    for (int64_t row = first_row; row < min(first_row + kTile, packed.rows); ++row) {
      uint8_t* to = out.data + part * out.strides[2] + row * out.strides[3] + panel * kTile * word;
      uint8_t ragged[sizeof(Segment)];
      Segment values = load_segment(packed.format, segment_at(packed, call.picks[part], panel, row));
      store_segment(out.format, columns == kTile ? to : ragged, values);
      if (columns < kTile) std::memcpy(to, ragged, columns * word);
    }
  }
}

}  // namespace
}  // namespace meshtwin
