#pragma once

#include <arm_neon.h>

#include <type_traits>

#include "codes.h"

namespace qrepack::cpu::neon {

struct Bytes {
  static constexpr int kSize = 16;
  static constexpr bool kCanStream = false;
  uint8x16_t v;

  static QREPACK_INLINE Bytes load(const Byte* from) { return {vld1q_u8(from)}; }
  static QREPACK_INLINE Bytes load_lanes(const Byte* from, Index) { return load(from); }
  QREPACK_INLINE void store(Byte* to) const { vst1q_u8(to, v); }
  QREPACK_INLINE void store_lanes(Byte* to, Index) const { store(to); }

  QREPACK_INLINE Bytes field(int first, int width) const {
    return {vandq_u8(vshlq_u8(v, vdupq_n_s8(std::int8_t(-first))), vdupq_n_u8(Byte((1 << width) - 1)))};
  }
  QREPACK_INLINE Bytes flipped(Byte bits) const { return {veorq_u8(v, vdupq_n_u8(bits))}; }
  QREPACK_INLINE Bytes evens_first() const {
    static constexpr Byte kOrder[kSize] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    return {vqtbl1q_u8(v, vld1q_u8(kOrder))};
  }
};

QREPACK_INLINE Bytes join_nibbles(Bytes low, Bytes high) { return {vsliq_n_u8(low.v, high.v, 4)}; }

template <int Width>
QREPACK_INLINE Bytes zip_low(Bytes a, Bytes b) {
  if constexpr (Width == 1) return {vzip1q_u8(a.v, b.v)};
  if constexpr (Width == 2)
    return {vreinterpretq_u8_u16(vzip1q_u16(vreinterpretq_u16_u8(a.v), vreinterpretq_u16_u8(b.v)))};
  if constexpr (Width == 4)
    return {vreinterpretq_u8_u32(vzip1q_u32(vreinterpretq_u32_u8(a.v), vreinterpretq_u32_u8(b.v)))};
  return {vcombine_u8(vget_low_u8(a.v), vget_low_u8(b.v))};
}

template <int Width>
QREPACK_INLINE Bytes zip_high(Bytes a, Bytes b) {
  if constexpr (Width == 1) return {vzip2q_u8(a.v, b.v)};
  if constexpr (Width == 2)
    return {vreinterpretq_u8_u16(vzip2q_u16(vreinterpretq_u16_u8(a.v), vreinterpretq_u16_u8(b.v)))};
  if constexpr (Width == 4)
    return {vreinterpretq_u8_u32(vzip2q_u32(vreinterpretq_u32_u8(a.v), vreinterpretq_u32_u8(b.v)))};
  return {vcombine_u8(vget_high_u8(a.v), vget_high_u8(b.v))};
}

struct Floats {
  static constexpr int kSize = 4;
  float32x4_t v;

  static QREPACK_INLINE Floats all(float value) { return {vdupq_n_f32(value)}; }
  static QREPACK_INLINE Floats from_codes(const Byte* from) {
    return {vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(from)))))};
  }
  static QREPACK_INLINE Floats from_int8(const Byte* from) {
    return {vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(four_bytes(from))))))};
  }
  // See Float8::as_half.
  template <class Code>
  static QREPACK_INLINE Floats from_float8(const Byte* from) {
    const uint16x4_t bits = vget_low_u16(vmovl_u8(four_bytes(from)));
    const uint16x4_t magnitude = vand_u16(bits, vdup_n_u16(0x7F));
    const uint16x4_t number =
        vorr_u16(vshl_n_u16(veor_u16(bits, magnitude), 8), vshl_n_u16(magnitude, 8 - Code::kHalfShift));
    const uint16x4_t nan = vceq_u16(vand_u16(bits, vdup_n_u16(Code::kNanMask)), vdup_n_u16(Code::kNanBits));
    const uint16x4_t half = vorr_u16(number, vand_u16(nan, vdup_n_u16(0x7E00)));
    return {vmulq_n_f32(vcvt_f32_f16(vreinterpret_f16_u16(half)), Code::kHalfFactor)};
  }

  template <class T>
  static QREPACK_INLINE Floats load(const Byte* from) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16))};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)))};
    } else {
      return {vreinterpretq_f32_u8(vld1q_u8(from))};
    }
  }

  template <class T>
  QREPACK_INLINE Floats rounded() const {
    Byte narrowed[kSize * sizeof(typename T::Bits)];
    store<T>(narrowed);
    return load<T>(narrowed);
  }

  // The bytes of the nearest values of a 16-bit type.
  template <class T>
  QREPACK_INLINE uint8x8_t halves() const {
    if constexpr (std::is_same_v<T, Float16>) return vreinterpret_u8_f16(vcvt_f16_f32(v));
    // A NaN made from bf16 inputs has no low bits, so the addition cannot carry it into a number.
    const uint32x4_t bits = vreinterpretq_u32_f32(v);
    const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
    return vreinterpret_u8_u16(vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7FFF))));
  }

  template <class T>
  QREPACK_INLINE void store(Byte* to) const {
    if constexpr (std::is_same_v<T, Float32>) {
      vst1q_u8(to, vreinterpretq_u8_f32(v));
    } else {
      vst1_u8(to, halves<T>());
    }
  }

 private:
  static QREPACK_INLINE uint8x8_t four_bytes(const Byte* from) {
    return vreinterpret_u8_u32(vdup_n_u32(load_element<std::uint32_t>(from, 0)));
  }
};

QREPACK_INLINE Floats operator*(Floats a, Floats b) { return {vmulq_f32(a.v, b.v)}; }
QREPACK_INLINE Floats operator-(Floats a, Floats b) { return {vsubq_f32(a.v, b.v)}; }

template <class T, int Count>
QREPACK_INLINE Bytes narrowed(const Floats (&floats)[Count]) {
  if constexpr (std::is_same_v<T, Float32>) {
    return {vreinterpretq_u8_f32(floats[0].v)};
  } else {
    return {vcombine_u8(floats[0].template halves<T>(), floats[1].template halves<T>())};
  }
}

// One table per byte of the values. NEON's loads and stores split and merge them.
template <class T>
class Lookup {
 public:
  QREPACK_INLINE explicit Lookup(const Byte* table) {
    if constexpr (kPlanes == 2) {
      planes_ = vld2q_u8(table);
    } else {
      planes_ = vld4q_u8(table);
    }
  }

  QREPACK_INLINE void apply(const Byte* codes, Byte* to) const {
    Planes values;
    for (int i = 0; i < kPlanes; ++i) values.val[i] = vqtbl1q_u8(planes_.val[i], vld1q_u8(codes));
    if constexpr (kPlanes == 2) {
      vst2q_u8(to, values);
    } else {
      vst4q_u8(to, values);
    }
  }

  template <class Code>
  QREPACK_INLINE bool find_float8(const Byte* from, Bytes (&values)[2]) const {
    constexpr int kBinade = 1 << Code::kMantissaBits;
    const uint8x16_t codes = vld1q_u8(from), magnitude = vandq_u8(codes, vdupq_n_u8(0x7F));
    const uint8x16_t special =
        vceqq_u8(vandq_u8(codes, vdupq_n_u8(Code::kSpecialMask)), vdupq_n_u8(Code::kSpecialMask & Code::kNanBits));
    if (vmaxvq_u8(special) != 0) return false;
    const uint8x16_t index = vminq_u8(magnitude, vbslq_u8(vdupq_n_u8(kBinade - 1), codes, vdupq_n_u8(kBinade)));
    const uint8x16_t low = vqtbl1q_u8(planes_.val[0], index), powers = vsubq_u8(magnitude, index);
    const uint8x16_t high = vbslq_u8(vdupq_n_u8(0x80), codes, vqtbl1q_u8(planes_.val[1], index));
    const uint8x16_t step = vdupq_n_u8(1 << (7 - Code::kMantissaBits));
    values[0].v = vreinterpretq_u8_u16(
        vmlal_u8(vreinterpretq_u16_u8(vzip1q_u8(low, high)), vget_low_u8(powers), vget_low_u8(step)));
    values[1].v = vreinterpretq_u8_u16(vmlal_high_u8(vreinterpretq_u16_u8(vzip2q_u8(low, high)), powers, step));
    return true;
  }

 private:
  static constexpr int kPlanes = sizeof(typename T::Bits);
  using Planes = std::conditional_t<kPlanes == 2, uint8x16x2_t, uint8x16x4_t>;
  Planes planes_;
};

}  // namespace qrepack::cpu::neon
