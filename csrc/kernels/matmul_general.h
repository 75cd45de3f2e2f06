// The matrix unit's arithmetic in integers. It holds for any exponents, and takes the tiles that the float kernel
// can't.
#pragma once

#include "matmul_exact.h"

namespace meshtwin {
namespace {

INLINE GroupSum general_group(const uint32_t* a, const Segment* w, int vector, Phase phase) {
  I exponents[kGroup], top = splat(kAbsent), units{};
  for (int j = 0; j < kGroup; ++j) {
    const I of_a = exponent_of(splat(a[j])), of_w = exponent_of(w[j].v[vector]);
    exponents[j] = (of_a == 0) | (of_w == 0) ? splat(kAbsent) : of_a + of_w - (kBias + phase.offset);
    top = max(top, exponents[j]);
  }
  for (int j = 0; j < kGroup; ++j) {
    const I whole_a = significand_of<11>(splat(a[j])), whole_w = significand_of<10>(w[j].v[vector]);
    units +=
        with_sign_of(a[j] ^ w[j].v[vector], shift_up(partial_product(whole_a, whole_w, phase), top - exponents[j]));
  }
  return if_present(units, top);
}

NOINLINE void general_tile(const Arithmetic& how, const ARows& rows, Format w_format, const uint8_t* w_from,
                           Segment* registers) {
  Segment w[kTile];
  for (int k = 0; k < kTile; ++k) w[k] = load_segment(w_format, w_from + k * segment_bytes(w_format));
  for (int row = 0; row < rows.rows; ++row) {
    uint32_t a[kTile];
    store(a, load_a(rows.format, rows.from + row * rows.stride, rows.columns));
    for (int index = 0; index < how.fidelity_phases; ++index) {
      for (int k = 0; k < kTile; k += 2 * kGroup) {
        for (int v = 0; v < kVectors; ++v) {
          const GroupSum first = general_group(a + k, w + k, v, kPhases[index]);
          const GroupSum second = general_group(a + k + kGroup, w + k + kGroup, v, kPhases[index]);
          registers[row].v[v] = step(registers[row].v[v], first, second, how.fp32_dest, how.accumulator_bug);
        }
      }
    }
  }
}

constexpr int kLowestSum = kBias - 89, kHighestSum = kBias + 100;

// Whether the float kernel may go on from these sums: each is zero, or between those biased exponents.
NOINLINE bool are_ordinary(const Segment* sums, int rows) {
  U extreme{};
  for (int row = 0; row < rows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const I exponent = exponent_of(sums[row].v[v]);
      extreme |= U((exponent != 0) & ((exponent < kLowestSum) | (exponent >= kHighestSum)));
    }
  }
  return !any(extreme);
}

}  // namespace
}  // namespace meshtwin
