#pragma once

#include <immintrin.h>

#include <type_traits>

#include "floats.h"

namespace qrepack::cpu::avx2 {

QREPACK_INLINE __m128i load_lane(const Byte* from) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)); }
QREPACK_INLINE void store_lane(Byte* to, __m128i lane) { _mm_storeu_si128(reinterpret_cast<__m128i*>(to), lane); }
QREPACK_INLINE __m128i load_half_lane(const Byte* from) {
  return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
}
QREPACK_INLINE __m128i evens_first_order() {
  return _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
}

struct Bytes {
  static constexpr int kSize = 32;
  static constexpr bool kCanStream = true;
  __m256i v;

  static QREPACK_INLINE Bytes load(const Byte* from) {
    return {_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))};
  }
  static QREPACK_INLINE Bytes load_lanes(const Byte* from, Index lane_stride) {
    if (lane_stride == 16) return load(from);
    return {_mm256_inserti128_si256(_mm256_castsi128_si256(load_lane(from)), load_lane(from + lane_stride), 1)};
  }
  QREPACK_INLINE void store(Byte* to) const { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), v); }
  QREPACK_INLINE void store_lanes(Byte* to, Index lane_stride) const {
    if (lane_stride == 16) return store(to);
    store_lane(to, _mm256_castsi256_si128(v));
    store_lane(to + lane_stride, _mm256_extracti128_si256(v, 1));
  }

  QREPACK_INLINE void stream(Byte* to) const { _mm256_stream_si256(reinterpret_cast<__m256i*>(to), v); }
  QREPACK_INLINE void stream_lanes(Byte* to, Index lane_stride) const {
    if (lane_stride == 16) return stream(to);
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(v));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + lane_stride), _mm256_extracti128_si256(v, 1));
  }
  static QREPACK_INLINE void finish_streams() { _mm_sfence(); }

  QREPACK_INLINE Bytes flipped(Byte bits) const { return {_mm256_xor_si256(v, _mm256_set1_epi8(char(bits)))}; }
  QREPACK_INLINE Bytes evens_first() const {
    return {_mm256_shuffle_epi8(v, _mm256_broadcastsi128_si256(evens_first_order()))};
  }
  QREPACK_INLINE Bytes field(int first, int width) const {
    return {_mm256_and_si256(_mm256_srli_epi16(v, first), _mm256_set1_epi8(char((1 << width) - 1)))};
  }
};

QREPACK_INLINE Bytes join_nibbles(Bytes low, Bytes high) {
  return {_mm256_or_si256(low.v, _mm256_slli_epi16(high.v, 4))};
}

template <int Width>
QREPACK_INLINE Bytes zip_low(Bytes a, Bytes b) {
  if constexpr (Width == 1) return {_mm256_unpacklo_epi8(a.v, b.v)};
  if constexpr (Width == 2) return {_mm256_unpacklo_epi16(a.v, b.v)};
  if constexpr (Width == 4) return {_mm256_unpacklo_epi32(a.v, b.v)};
  return {_mm256_unpacklo_epi64(a.v, b.v)};
}

template <int Width>
QREPACK_INLINE Bytes zip_high(Bytes a, Bytes b) {
  if constexpr (Width == 1) return {_mm256_unpackhi_epi8(a.v, b.v)};
  if constexpr (Width == 2) return {_mm256_unpackhi_epi16(a.v, b.v)};
  if constexpr (Width == 4) return {_mm256_unpackhi_epi32(a.v, b.v)};
  return {_mm256_unpackhi_epi64(a.v, b.v)};
}

struct Floats {
  static constexpr int kSize = 8;
  __m256 v;

  static QREPACK_INLINE Floats all(float value) { return {_mm256_set1_ps(value)}; }
  static QREPACK_INLINE Floats from_codes(const Byte* from) {
    return {_mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load_half_lane(from)))};
  }
  static QREPACK_INLINE Floats from_int8(const Byte* from) {
    return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_half_lane(from)))};
  }
  // See float8_as_half. Extending the sign puts it in the top two bits, and the lower of them stays set only for a NaN.
  static QREPACK_INLINE Floats from_float8(const Byte* from) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_half_lane(from)), 7);
    const __m128i ones = _mm_set1_epi16(0x7F << 7), spare = _mm_set1_epi16(0x4000);
    const __m128i nan = _mm_and_si128(_mm_cmpeq_epi16(_mm_and_si128(shifted, ones), ones), spare);
    const __m128i half = _mm_or_si128(_mm_andnot_si128(spare, shifted), nan);
    return {_mm256_mul_ps(_mm256_cvtph_ps(half), _mm256_set1_ps(kFloat8Factor))};
  }

  template <class T>
  static QREPACK_INLINE Floats load(const Byte* from) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_lane(from)), 16))};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {_mm256_cvtph_ps(load_lane(from))};
    } else {
      return {_mm256_castsi256_ps(Bytes::load(from).v)};
    }
  }

  template <class T>
  QREPACK_INLINE Floats rounded() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      // A NaN made from bf16 inputs has no low bits, so the addition cannot carry it into a number.
      const __m256i bits = _mm256_castps_si256(v);
      const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
      const __m256i sum = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
      return {_mm256_castsi256_ps(_mm256_and_si256(sum, _mm256_set1_epi32(-0x10000)))};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {_mm256_cvtph_ps(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))};
    } else {
      return *this;
    }
  }

  template <class T>
  QREPACK_INLINE void store(Byte* to) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const __m256i bits = _mm256_srli_epi32(_mm256_castps_si256(rounded<T>().v), 16);
      store_lane(to, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
    } else if constexpr (std::is_same_v<T, Float16>) {
      store_lane(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
    } else {
      Bytes{_mm256_castps_si256(v)}.store(to);
    }
  }
};

QREPACK_INLINE Floats operator*(Floats a, Floats b) { return {_mm256_mul_ps(a.v, b.v)}; }
QREPACK_INLINE Floats operator-(Floats a, Floats b) { return {_mm256_sub_ps(a.v, b.v)}; }

// 16-bit values: one byte shuffle finds the low bytes, and another the high bytes.
template <class T>
class Lookup {
 public:
  QREPACK_INLINE explicit Lookup(const Byte* table) {
    const __m128i first = _mm_shuffle_epi8(load_lane(table), evens_first_order());
    const __m128i second = _mm_shuffle_epi8(load_lane(table + 16), evens_first_order());
    low_ = _mm256_broadcastsi128_si256(_mm_unpacklo_epi64(first, second));
    high_ = _mm256_broadcastsi128_si256(_mm_unpackhi_epi64(first, second));
  }

  QREPACK_INLINE void apply(const Byte* codes, Byte* to) const {
    // The zips work inside lanes, so the middle quarters swap places beforehand.
    const __m256i index = _mm256_permute4x64_epi64(Bytes::load(codes).v, 0xD8);
    const Bytes low{_mm256_shuffle_epi8(low_, index)}, high{_mm256_shuffle_epi8(high_, index)};
    zip_low<1>(low, high).store(to);
    zip_high<1>(low, high).store(to + Bytes::kSize);
  }

 private:
  __m256i low_, high_;
};

template <>
class Lookup<Float32> {
 public:
  QREPACK_INLINE explicit Lookup(const Byte* table)
      : first_(Floats::load<Float32>(table).v), second_(Floats::load<Float32>(table + Bytes::kSize).v) {}

  QREPACK_INLINE void apply(const Byte* codes, Byte* to) const {
    for (int i = 0; i < Bytes::kSize; i += Floats::kSize) {
      const __m256i index = _mm256_cvtepu8_epi32(load_half_lane(codes + i));
      const __m256 in_second = _mm256_castsi256_ps(_mm256_slli_epi32(index, 28));
      const Floats values{_mm256_blendv_ps(_mm256_permutevar8x32_ps(first_, index),
                                           _mm256_permutevar8x32_ps(second_, index), in_second)};
      values.store<Float32>(to + 4 * i);
    }
  }

 private:
  __m256 first_, second_;
};

}  // namespace qrepack::cpu::avx2
