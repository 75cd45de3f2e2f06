// One tile of K into the register, by the quickest kernel that is exact for its exponents.
#pragma once

#include "matmul_fast.h"
#include "matmul_general.h"

namespace meshtwin {
namespace {

// False, with nothing changed, if a sum would outgrow the float kernel.
NOINLINE bool lift_registers(Segment* registers, int rows) {
  U* const d = registers[0].v;
  I highest{};
  for (int i = 0; i < rows * kVectors; ++i) highest = max(highest, exponent_of(d[i]));
  if (any(U(highest >= kHighestSum - kLift))) return false;
  for (int i = 0; i < rows * kVectors; ++i) d[i] = lifted(flush(d[i]), kLift);
  return true;
}

INLINE ExactPlan exact_plan(const Arithmetic& how, ACut cut, Format w) {
  return {how.fidelity_phases, cut.has_low, how.fidelity_phases > 1 && w != Format::BF4,
          minus_one_unit(how.accumulator_bug)};
}

// `w` is contiguous and 32 rows deep. `ordinary` is what `are_ordinary` says of the registers. The result is whether
// that is sure to hold still.
template <Format format>
INLINE bool multiply_tile(const Arithmetic& how, const ARows& rows, ACut cut, const ATile& a, Kind kind,
                          const uint8_t* w, WTile& unpacked, Segment* registers, bool ordinary) {
  if (is_zero_tile<format>(w)) return true;
  if (how.fast) {
    (how.fidelity_phases == 1 ? fast_tile<format, true> : fast_tile<format, false>)(a.high, rows.rows, w, unpacked,
                                                                                    registers);
    if (cut.has_low) fast_tile<format, true>(a.low, rows.rows, w, unpacked, registers);
    return true;
  }
  const ExactPlan plan = exact_plan(how, cut, format);
  const bool is_tiny = kind == Kind::Tiny;
  const bool in_floats =
      (is_tiny || (ordinary && kind == Kind::Ordinary)) &&
      (plan.w_has_low ? read_exact_w<format, true>(w, unpacked) : read_exact_w<format, false>(w, unpacked)) &&
      (!is_tiny || lift_registers(registers, rows.rows));
  if (!in_floats) return general_tile(how, rows, format, w, registers), false;
  if (!is_tiny) {
    (how.fp32_dest ? exact_tile<WideStep<false>> : exact_tile<NarrowStep<false>>)(a, 0, rows.rows, unpacked, registers,
                                                                                  plan);
    return true;
  }
  (how.fp32_dest ? exact_tile<WideStep<true>> : exact_tile<NarrowStep<true>>)(a, 0, rows.rows, unpacked, registers,
                                                                              plan);
  for (U *d = registers[0].v, *end = d + rows.rows * kVectors; d < end; ++d) *d = lifted(flush(*d), -kLift);
  return false;
}

// Fast sums have more bits than the 16-bit register. For exact ones this changes nothing.
INLINE Segment in_register(const Segment& sums, bool fp32_dest) {
  return map([&](int i) { return fp32_dest ? fit(sums.v[i]) : round_away<8>(fit(sums.v[i])); });
}

}  // namespace
}  // namespace meshtwin
