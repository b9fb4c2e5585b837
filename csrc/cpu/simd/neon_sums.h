// The NEON operations that the matmul adds. cpu/simd.h lists them.
#pragma once

#include "cpu/simd/neon_words.h"

namespace qrepack::cpu::neon {

constexpr int kVectorRegisters = 32;

QREPACK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return {vfmaq_f32(c.v, a.v, b.v)}; }
QREPACK_INLINE float sum_of(Floats floats) { return vaddvq_f32(floats.v); }

template <class Code>
QREPACK_INLINE void numbers_of(const Byte* codes, Floats (&numbers)[2]) {
  const int16x8_t wide = vmovl_s8(vreinterpret_s8_u8(vld1_u8(codes)));
  if constexpr (std::is_same_v<Code, Int8>) {
    numbers[0].v = vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))), numbers[1].v = vcvtq_f32_s32(vmovl_high_s16(wide));
  } else {
    constexpr int kShift = 8 - Code::kHalfShift;
    uint16x8_t halves = vshlq_n_u16(vreinterpretq_u16_s16(wide), kShift);
    if constexpr (Code::kHalfShift > 0) {  // Otherwise the codes are the tops of fp16s, NaNs included.
      const uint16x8_t nans =
          vceqq_u16(vandq_u16(halves, vdupq_n_u16(Code::kNanMask << kShift)), vdupq_n_u16(Code::kNanBits << kShift));
      halves = vorrq_u16(vandq_u16(halves, vdupq_n_u16(0x8000 | 0x7F << kShift)), nans);
    }
    numbers[0].v = vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(halves)));
    numbers[1].v = vcvt_high_f32_f16(vreinterpretq_f16_u16(halves));
  }
}

// A code stays at its place in the byte, and the scale makes up for that.
class GroupValues {
 public:
  QREPACK_INLINE void set(float scale, float shift, int first_bit, int bits) {
    mask_ = vdup_n_u8(Byte(((1 << bits) - 1) << first_bit));
    scale_ = vdupq_n_f32(scale * bit_cast<float>((127 - first_bit) << 23)), offset_ = vdupq_n_f32(-shift);
  }

  QREPACK_INLINE void look_up(const Byte* codes, Floats (&values)[2]) const {
    const uint16x8_t fields = vmovl_u8(vand_u8(vld1_u8(codes), mask_));
    values[0].v = vfmaq_f32(offset_, vcvtq_f32_u32(vmovl_u16(vget_low_u16(fields))), scale_);
    values[1].v = vfmaq_f32(offset_, vcvtq_f32_u32(vmovl_high_u16(fields)), scale_);
  }

 private:
  uint8x8_t mask_;
  float32x4_t scale_, offset_;
};

struct Shorts {
  static constexpr int kSize = 8;
  int16x8_t v;

  static QREPACK_INLINE Shorts load(const Short* from) { return {vld1q_s16(from)}; }
  static QREPACK_INLINE Shorts from_int8(const Byte* from) { return {vmovl_s8(vreinterpret_s8_u8(vld1_u8(from)))}; }
  static QREPACK_INLINE Shorts from_uint8(const Byte* from) { return {vreinterpretq_s16_u16(vmovl_u8(vld1_u8(from)))}; }
  QREPACK_INLINE Shorts masked(Short mask) const { return {vandq_s16(v, vdupq_n_s16(mask))}; }
};

QREPACK_INLINE Words add_products(Words sums, Shorts a, Shorts b) {
  return {vmlal_high_s16(vmlal_s16(sums.v, vget_low_s16(a.v), vget_low_s16(b.v)), a.v, b.v)};
}
QREPACK_INLINE Words operator-(Words a, Words b) { return {vsubq_s32(a.v, b.v)}; }
QREPACK_INLINE Floats converted(Words words) { return {vcvtq_f32_s32(words.v)}; }
QREPACK_INLINE void store_shorts(Words words, Short* to) { vst1_s16(to, vmovn_s32(words.v)); }

}  // namespace qrepack::cpu::neon
