// One tile of K into the chip's register, on NVIDIA's tensor cores.
//
// The chip rounds each product of a group of 8 to a multiple of 2^(T - 10), with ties away, where T is the group's
// largest exponent. A tensor core of Hopper or Blackwell also puts its 16 products on a grid before it adds them: it
// cuts them toward zero, 25 places below the largest exponent among them and C.
//
// 1. Two cuts make a rounding: round(x) = trunc(2x) - trunc(x). So a group's sum is a multiply by 2W plus one by -W.
// 2. A *ghost* sets the grid. A group fills 8 of the 16 places. In the other 8, B is an identity, and A holds a value
//    for each output whose product has the exponent T + 15. Those registers of A have the layout of the result, so a
//    lane supplies its own ghosts.
// 3. The ghost must go again, or the sum would lose its last two bits.
//    - Without DENORMAL, C holds the ghost and the identity is -1.
//    - With DENORMAL, the identity is the smallest denormal. Its exponent counts in full, but its value is 2^-7 of
//      that, so the first multiply can keep the ghost and the second cancel it. C is then free for the step's nudge.
//      This is right only if a product with a zero has no say in the grid, on which published models disagree.
// 4. T is a product too: of 2^(4 e(A)) and 2^(4 e(W)). Eight terms add less than 4 to the largest exponent, so a
//    quarter of the sum's exponent is T.
//
// Defines, beside those of the headers: DENORMAL.
#pragma once

#include "blocks.h"
#include "scaling.h"

// The exponent of a group without products.
constexpr int kFloor = -76;

// A lane's share of 8 columns of the register.
typedef Register<4 * ROW_TILES, 4>::Chunk Held[ROW_TILES];

// A lane's two weights of a group and a column, scaled: twice their high parts, and -2^5 times their low parts.
struct Parts {
  u32 twice_high, minus_low;
};

// Two bfloat16 of W, scaled, and then doubled.
INLINE u32 doubled_pair(u32 pair, int w_top) { return fma2(pair, both((kBias + kTop + 1 - w_top) << 7), 0); }

INLINE Parts parts_of_doubled(u32 whole) {
  const u32 high = whole & both(0xFFF8);
  return {high, fma2(fma2(high, both(0xBF80), whole), both(0xC180), 0)};  // times -1, and times -16
}

// One tile of K into 8 columns of the register. `identities` has a copy of the identity for each use, the second of
// each two with the other sign if DENORMAL. They come from memory so that the compiler keeps each beside its weights,
// and copies none.
INLINE void multiply(Held& held, const u32 (&a)[ROW_TILES][kFragmentWords], const Parts (&w)[4],
                     const u32 (&identities)[16], int minus_one_unit) {
  u32 ghosts[ROW_TILES][4][2], twice[2][4], minus[2][4];
  float tops[ROW_TILES][2][4];

  UNROLL for (int g = 0; g < 4; ++g) {
    twice[0][g] = w[g].twice_high, minus[0][g] = fma2(w[g].twice_high, both(0xBF00), 0);  // times -1/2
    minus[1][g] = w[g].minus_low, twice[1][g] = fma2(w[g].minus_low, both(0xC000), 0);    // times -2
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    u32 found[ROW_TILES][2][2];  // the top byte of each sum of powers, which is twice T and a constant, or one more
    UNROLL for (int i = 0; i < 2; ++i) {
      const int g = 2 * half + i;
      const u32 powers = add_or_zero2(w[g].twice_high & both(0x7F80), both((kOperandWindow - kBias - kTop) * 128)) * 4;
      UNROLL for (int r = 0; r < ROW_TILES; ++r) {
        float sums[4];
        mma8(sums, a[r][8 * kPowers + 2 * g], a[r][8 * kPowers + 2 * g + 1], powers);
        UNROLL for (int j = 0; j < 2; ++j) {
          found[r][i][j] = bytes(as_bits(sums[2 * j]), as_bits(sums[2 * j + 1]), 0xF7B3);
          ghosts[r][g][j] = found[r][i][j] * 64 + both((kFloor + 15 + kBias + (DENORMAL ? 126 : 0)) << 7);
        }
      }
    }
    UNROLL for (int r = 0; r < ROW_TILES; ++r) UNROLL for (int j = 0; j < 2; ++j) {
      const u32 larger = max2(found[r][0][j], found[r][1][j]);
      tops[r][half][2 * j] = as_float(larger * (64 << 16) + binades(kBias + kFloor + kLead));
      tops[r][half][2 * j + 1] = as_float(larger * 64 + binades(kBias + kFloor + kLead));
    }
  }

  UNROLL for (int step = 0; step < 2 * FIDELITY_PHASES; ++step) {
    const int phase = step / 2, turn = turn_after(step);
    UNROLL for (int r = 0; r < ROW_TILES; ++r) {
      float (&d)[4] = held[r].values;
      float anchors[4], nudges[4], sums[2][4] = {};
      UNROLL for (int i = 0; i < 4; ++i) {
        anchors[i] = step_anchor(d[i], tops[r][step % 2][i]);
        nudges[i] = FP32_DEST || !DENORMAL ? 0 : anchors[i] * kNudge;
      }
      UNROLL for (int i = 0; i < 2 * has_products(phase); ++i) {
        const int g = step % 2 * 2 + i;
        const u32 *part = a[r] + 8 * (phase < 2 || !A_HAS_LOW ? kHighParts : kLowParts) + 2 * g, *ghost = ghosts[r][g];
        const u32* identity = identities + phase % 2 * 8 + 2 * g;
        const auto mma = [&](float (&out)[4], bool second, const float (&c)[4]) {
          mma16(out, part[0], part[1], ghost[0], ghost[1], (second ? minus : twice)[phase % 2][g], identity[second], c);
        };
        float finer[4];
        if (DENORMAL) {
          mma(finer, false, nudges), mma(sums[i], true, finer);
          continue;
        }
        float c[4];
        UNROLL for (int j = 0; j < 4; ++j) c[j] = as_float(j % 2 ? ghost[j / 2] & 0xFFFF0000 : ghost[j / 2] << 16);
        mma(finer, false, c), mma(sums[i], true, c);
        UNROLL for (int j = 0; j < 4; ++j) {
          sums[i][j] += finer[j];
          if (!FP32_DEST) sums[i][j] = fma_down(anchors[j], kNudge, sums[i][j]);
        }
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        d[i] = FP32_DEST ? wide_step(d[i], anchors[i], sums[0][i], sums[1][i], turn, minus_one_unit)
                         : narrow_step(d[i], anchors[i], sums[0][i], sums[1][i], turn);
      }
    }
  }
}

// Whether the scaled products stay above the floor, and the chip would neither flush nor overflow.
INLINE bool in_window(Exponents a, Exponents w) {
  const int a_span = a.top - a.bottom, w_span = w.top - w.bottom;
  if (max(a_span, w_span) > kOperandWindow || 2 * kTop - a_span - w_span < lowest_product(kFloor)) return false;
  return min(a.top, w.top) >= -60 && max(a.top, w.top) <= 60 && a.top + w.top >= -40 && a.top + w.top <= 80;
}
