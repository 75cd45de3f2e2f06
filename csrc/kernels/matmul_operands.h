// A tile of each operand, unpacked into the floats and exponent bytes that the multiplying loops read.
#pragma once

#include "formats.h"
#include "matrix_unit.h"

namespace meshtwin {
namespace {

// The float kernel is exact while nonzero operands have these biased exponents. Products then have exponents from -78
// to 64, and nothing that it forms from them leaves float32's normal range.
constexpr int kLowestA = kBias - 43, kLowestW = kBias - 35, kHighest = kBias + 32;

// weight byte - distance byte = the biased exponent of 2^(e(a) + e(w) + 13). A pair with a zero comes to at most
// kFloor.
constexpr int kWeightOffset = 64, kDistanceOrigin = 178, kFloor = 49;

// A tile of A with smaller values than that, and none from 2 up, is *tiny*, as the weights of a softmax often are. It
// is multiplied 2^kLift times too large. That brings the smallest product that the chip keeps, 2^-126, to kFloor + 1.
constexpr int kLift = 36, kHighestTiny = kBias;

enum class Kind : uint8_t { Unread, Zero, Ordinary, Tiny, Extreme };

// Low parts are scaled up by their phase's offset, so that all phases share their anchors.

// Some rows of one tile of A. Byte g of a row's distance j belongs to k = 8g + j, as in the weights' exponents.
struct ATile {
  float (*high)[kTile];
  float (*low)[kTile];
  uint32_t (*distances)[kGroup];
};

struct WTile {
  F high[kTile][kVectors], low[kTile][kVectors];
  U exponents[kGroup][kVectors];
};

// What the matrix unit reads of a row of A. Columns past K count as zero.
INLINE Segment load_a(Format format, const uint8_t* from, int columns) {
  Segment x = load_segment(format, from);
  return map([&](int i) { return column_numbers(i) < uint32_t(columns) ? chop<11>(flush(x.v[i])) : U{}; });
}

// Exact numerics nudge each part of A outward, which turns an FMA's ties to even into ties away.
constexpr float kOutward = 1 + 0x1p-15f;

// How A is cut.
struct ACut {
  bool has_low, keep_whole, exact;
};

// Only HiFi3 and HiFi4 read A's low part, and a block format has none.
INLINE ACut cut_of(Format format, const Arithmetic& how) {
  const bool matters = how.fidelity_phases > 2 && !is_block(format), whole = how.fast && how.fidelity_phases == 4;
  return {matters && !whole, whole, !how.fast};
}

INLINE int64_t a_tile_bytes(ACut cut, int64_t rows) {
  return rows * 4 * (kTile + kTile * cut.has_low + kGroup * cut.exact);
}

INLINE ATile a_tile_in(uint8_t* memory, ACut cut, int rows) {
  auto* floats = reinterpret_cast<float (*)[kTile]>(memory);
  return {floats, floats + rows, reinterpret_cast<uint32_t (*)[kGroup]>(floats + rows * (1 + cut.has_low))};
}

// Where some rows of one tile of A are stored.
struct ARows {
  Format format;
  const uint8_t* from;
  int64_t stride;
  int rows, columns;
};

INLINE U lifted(U x, int binades) { return x == 0 ? U{} : x + (uint32_t(binades) << 23); }

template <int Lift = 0>
NOINLINE Kind read_a(const ARows& a, ACut cut, const ATile& tile) {
  const F nudge = splat(cut.exact ? kOutward : 1);
  I highest{};
  U below_lowest = ~U{};
  for (int row = 0; row < a.rows; ++row) {
    const Segment stored = load_a(a.format, a.from + row * a.stride, a.columns);
    uint32_t distances[kTile];
    UNROLL for (int i = 0; i < kVectors; ++i) {
      const U x = Lift ? lifted(stored.v[i], Lift) : stored.v[i];
      const I exponent = exponent_of(x);
      const F high = F(cut.keep_whole ? x : chop<7>(x));
      store(tile.high[row] + i * kLanes, high * nudge);
      if (cut.has_low) store(tile.low[row] + i * kLanes, (F(x) - high) * (cut.exact ? nudge * 0x1p7f : nudge));
      store(distances + i * kLanes, exponent == 0 ? splat(255) : kDistanceOrigin - exponent);
      highest = max(highest, exponent);
      below_lowest = min(below_lowest, U(exponent - 1));  // zeros wrap round, out of the way
    }
    if (!cut.exact) continue;
    for (int j = 0; j < kGroup; ++j) {
      tile.distances[row][j] = distances[j] | distances[j + 8] << 8 | distances[j + 16] << 16 | distances[j + 24] << 24;
    }
  }
  if constexpr (Lift != 0) return Kind::Tiny;
  if (!any(U(highest))) return Kind::Zero;
  if (!cut.exact) return Kind::Ordinary;
  if (!any(U(below_lowest < kLowestA - 1))) return any(U(highest > kHighest)) ? Kind::Extreme : Kind::Ordinary;
  return any(U(highest > kHighestTiny)) ? Kind::Extreme : read_a<kLift>(a, cut, tile);
}

// 2^(E - 127 - bits + 1) for each exponent byte. Where that is denormal, the smallest normal marks the tile as extreme.
template <int Bits>
struct BlockScales {
  uint32_t of[256];
  constexpr BlockScales() : of() {
    for (int exponent = 0; exponent < 256; ++exponent)
      of[exponent] = uint32_t(exponent < Bits ? 1 : exponent - Bits + 1) << 23;
  }
};

template <Format format>
INLINE F block_scale(const uint8_t* segment, int i) {
  static constexpr BlockScales<block_bits(format)> scales;
  return F(splat(scales.of[load_exponent(format, segment, i)]));
}

// What the matrix unit reads of a vector of weights.
template <Format format>
INLINE F load_weights(const uint8_t* segment, int i) {
  if constexpr (is_block(format)) return to_float(load_integers(format, segment, i)) * block_scale<format>(segment, i);
  if constexpr (format == Format::BF16) return F(load_halves(segment + i * sizeof(U) / 2));
  return F(chop<10>(load<U>(segment + i * sizeof(U))));
}

template <Format format>
INLINE F high_part(F weights) {
  return format == Format::BF4 ? weights : F(chop<5>(U(weights)));
}

template <Format format>
INLINE bool is_zero_tile(const uint8_t* from) {
  constexpr int kBytes = kTile * segment_bytes(format);
  if (load<uint64_t>(from) != 0) return false;
  U seen{};
  for (int offset = 0; offset < kBytes; offset += sizeof(U)) seen |= load<U>(from + offset);
  return !any(seen);
}

// False if the tile has a weight that is too large or too small for the float kernel.
template <Format format, bool HasLow>
NOINLINE bool read_exact_w(const uint8_t* from, WTile& tile) {
  Bytes below_lowest = Bytes(~U{}), highest{};
  for (int j = 0; j < kGroup; ++j) {
    UNROLL for (int i = 0; i < kVectors; ++i) {
      U words[kGroups];
      UNROLL for (int g = 0; g < kGroups; ++g) {
        const int k = kGroup * g + j;
        const F weights = load_weights<format>(from + k * segment_bytes(format), i), high = high_part<format>(weights);
        tile.high[k][i] = high;
        if constexpr (HasLow) tile.low[k][i] = (weights - high) * 0x1p5f;
        words[g] = U(weights);
      }
      const Bytes exponents = exponent_bytes(words);
      below_lowest = min(below_lowest, Bytes(exponents - 1));  // zeros wrap round, out of the way
      highest = max(highest, exponents);
      tile.exponents[j][i] = U(exponents + uint8_t{kWeightOffset});
    }
  }
  const Bytes too_small = saturating_sub(Bytes{} + uint8_t{kLowestW - 1}, below_lowest);
  return !any(U(too_small | saturating_sub(highest, Bytes{} + uint8_t{kHighest})));
}

}  // namespace
}  // namespace meshtwin
