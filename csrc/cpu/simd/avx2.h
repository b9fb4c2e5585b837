#pragma once

#include <immintrin.h>

#include <type_traits>

#include "codes.h"

namespace qrepack::cpu::QREPACK_ISA {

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
  // See Float8::as_half. Extending the sign puts it in the top bit, and in one more for the types that shift less.
  template <class Code>
  static QREPACK_INLINE Floats from_float8(const Byte* from) {
    constexpr int kShift = 8 - Code::kHalfShift;
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(load_half_lane(from)), kShift);
    const __m128i nan = _mm_cmpeq_epi16(_mm_and_si128(shifted, _mm_set1_epi16(short(Code::kNanMask << kShift))),
                                        _mm_set1_epi16(short(Code::kNanBits << kShift)));
    const __m128i number = _mm_and_si128(shifted, _mm_set1_epi16(short(0x8000 | 0x7F << kShift)));
    const __m128i half = _mm_or_si128(number, _mm_and_si128(nan, _mm_set1_epi16(0x7E00)));
    return {_mm256_mul_ps(_mm256_cvtph_ps(half), _mm256_set1_ps(Code::kHalfFactor))};
  }

  template <class T>
  static QREPACK_INLINE Floats load(const Byte* from) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      // Loading into both lanes takes no arithmetic, so one shuffle widens. An index of -1 gives a zero.
      const __m256i order = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1, 0x0908, -1, 0x0B0A,
                                              -1, 0x0D0C, -1, 0x0F0E);
      return {_mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_lane(from)), order))};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {_mm256_cvtph_ps(load_lane(from))};
    } else {
      return {_mm256_castsi256_ps(Bytes::load(from).v)};
    }
  }

  // The top halves are the nearest bfloat16s. A NaN made from bf16 inputs has no low bits, so it stays a NaN.
  QREPACK_INLINE __m256i bumped_to_bfloat16() const {
    const __m256i bits = _mm256_castps_si256(v);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    return _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
  }

  template <class T>
  QREPACK_INLINE Floats rounded() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {_mm256_castsi256_ps(_mm256_and_si256(bumped_to_bfloat16(), _mm256_set1_epi32(-0x10000)))};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {_mm256_cvtph_ps(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))};
    } else {
      return *this;
    }
  }

  template <class T>
  QREPACK_INLINE void store(Byte* to) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const __m256i bits = _mm256_srli_epi32(bumped_to_bfloat16(), 16);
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

template <class T, int Count>
QREPACK_INLINE Bytes narrowed(const Floats (&floats)[Count]) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const __m256i first = _mm256_srli_epi32(floats[0].bumped_to_bfloat16(), 16),
                  second = _mm256_srli_epi32(floats[1].bumped_to_bfloat16(), 16);
    return {_mm256_permute4x64_epi64(_mm256_packus_epi32(first, second), 0xD8)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    const __m128i first = _mm256_cvtps_ph(floats[0].v, _MM_FROUND_TO_NEAREST_INT);
    return {_mm256_inserti128_si256(_mm256_castsi128_si256(first),
                                    _mm256_cvtps_ph(floats[1].v, _MM_FROUND_TO_NEAREST_INT), 1)};
  } else {
    return {_mm256_castps_si256(floats[0].v)};
  }
}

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

  template <class Code>
  QREPACK_INLINE bool find_float8(const Byte* from, Bytes (&values)[2]) const {
    constexpr int kBinade = 1 << Code::kMantissaBits;
    const auto all = [](int byte) { return _mm256_set1_epi8(char(byte)); };
    const __m256i codes = _mm256_permute4x64_epi64(Bytes::load(from).v, 0xD8);
    const __m256i special =
        _mm256_cmpeq_epi8(_mm256_and_si256(codes, all(Code::kSpecialMask)), all(Code::kSpecialMask & Code::kNanBits));
    if (_mm256_movemask_epi8(special) != 0) return false;
    const __m256i magnitude = _mm256_and_si256(codes, all(0x7F));
    const __m256i index =
        _mm256_min_epu8(magnitude, _mm256_or_si256(_mm256_and_si256(codes, all(kBinade - 1)), all(kBinade)));
    const Bytes low{_mm256_shuffle_epi8(low_, index)};
    const Bytes high{_mm256_or_si256(_mm256_shuffle_epi8(high_, index), _mm256_xor_si256(codes, magnitude))};
    const Bytes powers{_mm256_sub_epi8(magnitude, index)}, zeros{_mm256_setzero_si256()};
    values[0].v = _mm256_add_epi16(zip_low<1>(low, high).v,
                                   _mm256_slli_epi16(zip_low<1>(powers, zeros).v, 7 - Code::kMantissaBits));
    values[1].v = _mm256_add_epi16(zip_high<1>(low, high).v,
                                   _mm256_slli_epi16(zip_high<1>(powers, zeros).v, 7 - Code::kMantissaBits));
    return true;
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

}  // namespace qrepack::cpu::QREPACK_ISA
