// The operations of simd_plain.h in NEON.
#pragma once

namespace meshtwin {
namespace {

constexpr bool kFuses = true, kRoundsUp = false;
INLINE F fma(F a, F b, F c) { return F(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))); }
INLINE F fma_up(F a, F b, F c) { return fma(a, b, c); }
INLINE F larger_magnitude(F so_far, F x) { return F(max(I(so_far), I(x) & 0x7FFFFFFF)); }
INLINE bool any(U x) { return vmaxvq_u32(uint32x4_t(x)) != 0; }
INLINE I floor_to_int(F x) { return I(vcvtmq_s32_f32(float32x4_t(x))); }
INLINE Bytes saturating_sub(Bytes a, Bytes b) { return Bytes(vqsubq_u8(uint8x16_t(a), uint8x16_t(b))); }
INLINE U and_or(U x, uint32_t mask, uint32_t bits) { return (x & mask) | bits; }
INLINE U join_halves(U low, U high) { return U(vtrn2q_u16(uint16x8_t(low), uint16x8_t(high))); }
INLINE I spread_max(I x) { return splat(vmaxvq_s32(int32x4_t(x))); }

INLINE I load_bytes(const uint8_t* from) {
  return I(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from)))))));
}

INLINE void store_bytes(uint8_t* to, I x) {
  int16x4_t words = vmovn_s32(int32x4_t(x));
  store(to, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(words, words))), 0));
}

INLINE U load_halves(const uint8_t* from) { return U(vshll_n_u16(load<uint16x4_t>(from), 16)); }
INLINE void store_halves(uint8_t* to, U x) { store(to, vshrn_n_u32(uint32x4_t(x), 16)); }

}  // namespace
}  // namespace meshtwin
