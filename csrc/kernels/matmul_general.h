// The matrix unit's arithmetic in integers. It holds for any exponents, and takes the tiles that the float kernel
// can't.
#pragma once

#include "matmul_exact.h"

namespace meshtwin {
namespace {

// A group's sum, in units of 2^(top - 10). Both are 0 if the group is absent.
struct GroupSum {
  I units, top;
};

INLINE GroupSum general_group(const uint32_t* a, const Segment* w, int vector, Phase phase) {
  I exponents[kGroup], top = splat(kAbsent), units{};
  for (int j = 0; j < kGroup; ++j) {
    const I of_a = exponent_of(splat(a[j])), of_w = exponent_of(w[j].v[vector]);
    exponents[j] = (of_a == 0) | (of_w == 0) ? splat(kAbsent) : of_a + of_w - (kBias + phase.offset);
    top = max(top, exponents[j]);
  }
  for (int j = 0; j < kGroup; ++j) {
    const I whole_a = significand_of<11>(splat(a[j])), whole_w = significand_of<10>(w[j].v[vector]);
    const I product = (phase.low_a ? (whole_a & 15) * 8 : whole_a >> 4) * (phase.low_w ? whole_w & 31 : whole_w >> 5);
    units += with_sign_of(a[j] ^ w[j].v[vector], shift_up(product, top - exponents[j]));
  }
  return {top > 0 ? units : I{}, max(top, I{})};
}

INLINE U general_step(U d, GroupSum first, GroupSum second, bool wide) {
  const I top = max(max(first.top, second.top), exponent_of(d)), held = units_away<24>(d, top);
  const I sum0 = shift_up(first.units * (1 << 13), top - first.top);
  const I sum1 = shift_up(second.units * (1 << 13), top - second.top);
  if (wide) {
    const I units = sum0 + sum1 + held;
    return scale(U(to_float_away(units == -1 ? splat(-(1 << 27)) : units)), top - (kBias + 23));
  }
  const I coarser = splat(13);
  const I units = shift_up(sum0, coarser) + shift_up(sum1, coarser) + with_sign_of(d, shift_up(abs(held), coarser));
  return from_units(units, top, false);
}

NOINLINE void general_tile(const MatmulCall& call, const uint8_t* a_from, int rows, int columns, const uint8_t* w_from,
                           Segment* registers) {
  Segment w[kTile];
  for (int k = 0; k < kTile; ++k) w[k] = load_segment(call.w.format, w_from + k * int(call.w.format));
  for (int row = 0; row < rows; ++row) {
    uint32_t a[kTile];
    store(a, load_a(call.a.format, a_from + row * call.a.row_stride, columns));
    for (int index = 0; index < call.phases; ++index) {
      for (int k = 0; k < kTile; k += 2 * kGroup) {
        for (int v = 0; v < kVectors; ++v) {
          const GroupSum first = general_group(a + k, w + k, v, kPhases[index]);
          const GroupSum second = general_group(a + k + kGroup, w + k + kGroup, v, kPhases[index]);
          registers[row].v[v] = general_step(registers[row].v[v], first, second, call.wide);
        }
      }
    }
  }
}

// Whether the float kernel may go on from these sums: each is zero, or from 2^-89 to 2^100.
NOINLINE bool are_ordinary(const Segment* sums, int rows) {
  U extreme{};
  for (int row = 0; row < rows; ++row) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const I exponent = exponent_of(sums[row].v[v]);
      extreme |= U((exponent != 0) & ((exponent < kBias - 89) | (exponent >= kBias + 100)));
    }
  }
  return !any(extreme);
}

}  // namespace
}  // namespace meshtwin
