// A tile of weights that is stored transposed, as attention's keys are, turned into segments of float32.
#pragma once

#include "formats.h"

namespace meshtwin {
namespace {

template <Format format>
INLINE void transpose_as(const uint8_t* from, int64_t stride, int count, Segment* to) {
  constexpr bool kInPairs = format == Format::BF16;  // two values to a lane, which halves the shuffles
  for (int first = 0; first < kTile; first += kLanes) {
    for (int v = 0; v < kVectors / (1 + kInPairs); ++v) {
      U square[kLanes];
      UNROLL for (int r = 0; r < kLanes; ++r) {
        const uint8_t* const segment = from + (first + r) * stride;
        square[r] = first + r >= count ? U{}
                    : is_block(format) ? load_block_vector(format, segment, v)
                                       : load<U>(segment + v * sizeof(U));
      }
      transpose(square);
      UNROLL for (int r = 0; r < kLanes; ++r) {
        if constexpr (kInPairs) {
          to[2 * (v * kLanes + r)].v[first / kLanes] = square[r] << 16;
          to[2 * (v * kLanes + r) + 1].v[first / kLanes] = square[r] & 0xFFFF0000;
        } else {
          to[v * kLanes + r].v[first / kLanes] = square[r];
        }
      }
    }
  }
}

// From `count` segments, `stride` bytes apart. The tile's other columns are zeros.
NOINLINE void transpose_tile(Format format, const uint8_t* from, int64_t stride, int count, Segment* to) {
  if (format == Format::BF16) return transpose_as<Format::BF16>(from, stride, count, to);
  if (format == Format::BF8) return transpose_as<Format::BF8>(from, stride, count, to);
  if (format == Format::BF4) return transpose_as<Format::BF4>(from, stride, count, to);
  transpose_as<Format::F32>(from, stride, count, to);
}

}  // namespace
}  // namespace meshtwin
