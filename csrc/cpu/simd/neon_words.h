// The NEON operations that quantizing adds. cpu/simd.h lists them.
#pragma once

#include "cpu/simd/neon.h"

namespace qrepack::cpu::neon {

struct Words {
  int32x4_t v;

  static QREPACK_INLINE Words all(std::int32_t value) { return {vdupq_n_s32(value)}; }
  static QREPACK_INLINE Words bits_of(Floats floats) { return {vreinterpretq_s32_f32(floats.v)}; }
  static QREPACK_INLINE Words nearest(Floats floats) { return {vcvtnq_s32_f32(floats.v)}; }
  QREPACK_INLINE Floats as_floats() const { return {vreinterpretq_f32_s32(v)}; }
  template <int Count>
  QREPACK_INLINE Words shifted_right() const {
    return {vshrq_n_s32(v, Count)};
  }
};

QREPACK_INLINE Words operator+(Words a, Words b) { return {vaddq_s32(a.v, b.v)}; }
QREPACK_INLINE Words operator&(Words a, Words b) { return {vandq_s32(a.v, b.v)}; }
QREPACK_INLINE Words greater_of(Words a, Words b) { return {vmaxq_s32(a.v, b.v)}; }

QREPACK_INLINE Floats operator+(Floats a, Floats b) { return {vaddq_f32(a.v, b.v)}; }
QREPACK_INLINE Floats operator/(Floats a, Floats b) { return {vdivq_f32(a.v, b.v)}; }
QREPACK_INLINE Floats lesser_of(Floats a, Floats b) { return {vminq_f32(a.v, b.v)}; }
QREPACK_INLINE Floats greater_of(Floats a, Floats b) { return {vmaxq_f32(a.v, b.v)}; }
QREPACK_INLINE Floats without_nans(Floats a) { return {vbslq_f32(vceqq_f32(a.v, a.v), a.v, vdupq_n_f32(0))}; }

QREPACK_INLINE Bytes saturated(const Words (&words)[4]) {
  const int16x8_t low = vqmovn_high_s32(vqmovn_s32(words[0].v), words[1].v);
  const int16x8_t high = vqmovn_high_s32(vqmovn_s32(words[2].v), words[3].v);
  return {vreinterpretq_u8_s8(vqmovn_high_s16(vqmovn_s16(low), high))};
}

template <bool ForZeroToo>
QREPACK_INLINE Bytes with_signs(Bytes codes, Bytes signs) {
  const uint8x16_t kept = ForZeroToo ? signs.v : vandq_u8(signs.v, vtstq_u8(codes.v, codes.v));
  return {vbslq_u8(vdupq_n_u8(0x80), kept, codes.v)};
}

QREPACK_INLINE Bytes stacked(Bytes low, Bytes high, int first_bit) {
  return {vorrq_u8(low.v, vshlq_u8(high.v, vdupq_n_s8(std::int8_t(first_bit))))};
}

template <class Bits>
QREPACK_INLINE Extremes<Bits> extremes_of_vectors(const Byte* from, Index vectors) {
  constexpr Bits kSign = Extremes<Bits>::kSign;
  if constexpr (sizeof(Bits) == 2) {
    uint16x8_t least = vreinterpretq_u16_u8(vld1q_u8(from)), greatest = least;
    int16x8_t greatest_signed = vreinterpretq_s16_u16(least);
    for (Index i = 1; i < vectors; ++i) {
      const uint16x8_t next = vreinterpretq_u16_u8(vld1q_u8(from + i * Bytes::kSize));
      least = vminq_u16(least, next), greatest = vmaxq_u16(greatest, next);
      greatest_signed = vmaxq_s16(greatest_signed, vreinterpretq_s16_u16(next));
    }
    return {vminvq_u16(least), vmaxvq_u16(greatest), Bits(Bits(vmaxvq_s16(greatest_signed)) ^ kSign)};
  } else {
    uint32x4_t least = vreinterpretq_u32_u8(vld1q_u8(from)), greatest = least;
    int32x4_t greatest_signed = vreinterpretq_s32_u32(least);
    for (Index i = 1; i < vectors; ++i) {
      const uint32x4_t next = vreinterpretq_u32_u8(vld1q_u8(from + i * Bytes::kSize));
      least = vminq_u32(least, next), greatest = vmaxq_u32(greatest, next);
      greatest_signed = vmaxq_s32(greatest_signed, vreinterpretq_s32_u32(next));
    }
    return {vminvq_u32(least), vmaxvq_u32(greatest), Bits(vmaxvq_s32(greatest_signed)) ^ kSign};
  }
}

}  // namespace qrepack::cpu::neon
