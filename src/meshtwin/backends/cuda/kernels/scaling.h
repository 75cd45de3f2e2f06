// What fragments.cu and tensor_cores.cu agree on: the scale of the operands, and the layout of A.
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

INLINE int bands_of(const Problem& p) { return (p.rows + 16 * ROW_TILES - 1) / (16 * ROW_TILES); }

// The words of 16 x 32 of A. They lie in fours, lane by lane, so that a warp's loads are contiguous.
INLINE u32* fragments_of(const Problem& p, Offset row_tile, int tile) {
  return p.fragments + (row_tile * p.k_tiles() + tile) * kFragmentWords * 32;
}
INLINE int fragment_word(int lane, int word) { return word / 4 * 128 + 4 * lane + word % 4; }
