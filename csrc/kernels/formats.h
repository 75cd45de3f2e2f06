// Segments of 32 values: reading them from each format, and rounding them into it.
#pragma once

#include "arithmetic.h"

namespace meshtwin {
namespace {

constexpr int kVectors = kTile / kLanes, kBlockVectors = kVectors / 2;

struct Segment {
  U v[kVectors];
};

template <class Function>
INLINE Segment map(Function function) {
  Segment result;
  UNROLL for (int i = 0; i < kVectors; ++i) result.v[i] = function(i);
  return result;
}

INLINE U column_numbers(int i) {
  U numbers;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = uint32_t(i * kLanes + lane);
  return numbers;
}

constexpr bool is_word(Format format) { return format == Format::F32 || format == Format::Integer; }
constexpr bool is_block(Format format) { return format == Format::BF8 || format == Format::BF4; }
constexpr int block_bits(Format format) { return format == Format::BF8 ? 7 : 3; }

// A segment in a block format: signed integers, and the biased exponent of each half in every lane.
struct Blocks {
  I q[kVectors];
  I exponent[2];
};

INLINE I load_integers(Format format, const uint8_t* from, int i) {
  if (format == Format::BF8) return load_bytes(from + i * kLanes);
  I pairs = load_bytes(from + i % kBlockVectors * kLanes);
  return i < kBlockVectors ? I(U(pairs) << 28) >> 28 : pairs >> 4;
}

INLINE uint8_t load_exponent(Format format, const uint8_t* from, int i) {
  return from[segment_bytes(format) - 2 + i / kBlockVectors];
}

INLINE U block_value(Format format, I q, I exponent) {
  return q == 0 ? U{} : U(to_float(q)) + (U(exponent - (kBias + block_bits(format) - 1)) << 23);
}

INLINE U load_block_vector(Format format, const uint8_t* from, int i) {
  return block_value(format, load_integers(format, from, i), splat(int32_t{load_exponent(format, from, i)}));
}

INLINE Segment values_of(Format format, const Blocks& blocks) {
  return map([&](int i) { return block_value(format, blocks.q[i], blocks.exponent[i / kBlockVectors]); });
}

INLINE Segment load_segment(Format format, const uint8_t* from) {
  auto blocks = [from](Format block) { return map([&](int i) { return load_block_vector(block, from, i); }); };
  switch (format) {
    case Format::F32:
    case Format::Integer:
      return map([&](int i) { return load<U>(from + i * sizeof(U)); });
    case Format::BF16:
      return map([&](int i) { return load_halves(from + i * sizeof(U) / 2); });
    case Format::BF8:
      return blocks(Format::BF8);
    default:
      return blocks(Format::BF4);
  }
}

// Shares an exponent among each 16 values. `shorten` takes 24-bit magnitudes, aligned to it, to the format's bits.
template <class Shorten>
INLINE Blocks to_blocks(const Segment& x, Shorten shorten) {
  Blocks blocks;
  UNROLL for (int half = 0; half < 2; ++half) {
    const U* values = x.v + half * kBlockVectors;
    I top = exponent_of(values[0]);
    UNROLL for (int i = 1; i < kBlockVectors; ++i) top = max(top, exponent_of(values[i]));
    blocks.exponent[half] = top = spread_max(top);
    UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      I aligned = significand_of<24>(values[i]) >> min(top - exponent_of(values[i]), splat(31));
      blocks.q[half * kBlockVectors + i] = with_sign_of(values[i], shorten(aligned));
    }
  }
  return blocks;
}

INLINE Blocks host_blocks(Format format, const Segment& x) {
  const int bits = block_bits(format), dropped = 24 - bits;
  return to_blocks(x, [=](I aligned) {
    I nearest_even = (aligned + ((1 << (dropped - 1)) - 1) + ((aligned >> dropped) & 1)) >> dropped;
    return min(nearest_even, splat((1 << bits) - 1));
  });
}

// The device always rounds to 7 bits, and chops those to 3.
INLINE Blocks device_blocks(Format format, const Segment& x) {
  const int chopped = 7 - block_bits(format);
  return to_blocks(x, [=](I aligned) { return min((aligned + (1 << 16)) >> 17, splat(127)) >> chopped; });
}

INLINE void store_blocks(Format format, uint8_t* to, const Blocks& blocks) {
  if (format == Format::BF8) {
    UNROLL for (int i = 0; i < kVectors; ++i) store_bytes(to + i * kLanes, blocks.q[i]);
  } else {
    UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      store_bytes(to + i * kLanes, (blocks.q[i] & 15) | (blocks.q[i + kBlockVectors] * 16));
    }
  }
  UNROLL for (int half = 0; half < 2; ++half) to[segment_bytes(format) - 2 + half] = uint8_t(blocks.exponent[half][0]);
}

// Writes values that are already rounded: F32 and BF16 take their bits, a block format finds its exponents.
INLINE void store_segment(Format format, uint8_t* to, const Segment& x) {
  if (is_word(format)) {
    store(to, x);
  } else if (format == Format::BF16) {
    UNROLL for (int i = 0; i < kVectors; ++i) store_halves(to + i * sizeof(U) / 2, x.v[i]);
  } else {
    store_blocks(format, to, device_blocks(format, x));
  }
}

// The packer's rounding of single values, which for a block format precedes that of the block.
INLINE Segment packer_input(Format format, const Segment& x) {
  if (format == Format::F32) return x;
  return map([&](int i) { return packer_round(x.v[i], format == Format::BF16 ? 8 : 7); });
}

INLINE void pack(Format format, uint8_t* to, const Segment& x) { store_segment(format, to, packer_input(format, x)); }

// What is read back after `pack`.
INLINE Segment repacked(Format format, const Segment& x) {
  Segment rounded = packer_input(format, x);
  return is_block(format) ? values_of(format, device_blocks(format, rounded)) : rounded;
}

INLINE U host_bf16(U x) { return (x & ~kSign) > kExponent ? splat(0x7FC00000u) : round_even_to_bf16(x); }

// Writes the host's values `x`, read from format `from`, into `format` by one of the routes.
INLINE void round_into(Format format, uint8_t* to, Segment x, Format from, Rounding rounding) {
  if (is_word(format)) return store(to, x);
  if (from == Format::F32 && (format == Format::BF16 || rounding == Rounding::HostViaBf16)) {
    x = map([&](int i) { return host_bf16(x.v[i]); });
  }
  if (is_block(format)) return store_blocks(format, to, host_blocks(format, x));
  store_segment(format, to, rounding == Rounding::HostThenFit ? map([&](int i) { return fit(x.v[i]); }) : x);
}

}  // namespace
}  // namespace meshtwin
