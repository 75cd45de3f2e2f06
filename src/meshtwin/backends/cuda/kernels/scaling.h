// What the tensor cores are given: the scale of the operands, and the layout of A.
//
// Defines: A_HAS_LOW and ROW_TILES (of 16 rows, for each warp).
#pragma once

#include "problem.h"

// Each row of A, and each panel of W, is scaled so that its largest exponent is this. Then every ghost is finite.
constexpr int kTop = -7;
// The most binades that either may span, because 2^(4 e) must be a bfloat16.
constexpr int kOperandWindow = 46;

// A lane holds two neighbouring k, in two rows, of each of a tile's four groups: eight words for each of these.
enum { kHighParts, kPowers, kLowParts };
constexpr int kFragmentWords = A_HAS_LOW ? 24 : 16;

// Calls `put(part, pair)` for two neighbours in a row whose largest exponent is `top`.
template <class Put>
INLINE void cut_pair(float first, float second, int top, Put put) {
  const float scale = power_of_two(kTop - top);
  const auto high = [&](float x) { return as_float(as_bits(x * scale) & 0xFFFE0000); };
  const auto low = [&](float x) { return (x * scale - high(x)) * 128; };  // as large as a high part
  const auto power = [&](float x) {                                       // 2^(4 e), with the top at 2^60
    return x != 0 ? power_of_two(60 + 4 * max(field_of(x) - kBias - top, -kOperandWindow)) : 0;
  };
  put(kHighParts, pair_of(high(first), high(second)));
  put(kPowers, pair_of(power(first), power(second)));
  if (A_HAS_LOW) put(kLowParts, pair_of(low(first), low(second)));
}

INLINE int bands_of(const Problem& p) { return (p.rows + 16 * ROW_TILES - 1) / (16 * ROW_TILES); }

// The words of 16 x 32 of A. They lie in fours, lane by lane, so that a warp's loads are contiguous.
INLINE u32* fragments_of(const Problem& p, Offset row_tile, int tile) {
  return p.fragments + (row_tile * p.k_tiles() + tile) * kFragmentWords * 32;
}
INLINE int fragment_word(int lane, int word) { return word / 4 * 128 + 4 * lane + word % 4; }
