// The AVX2 operations that the matmul adds. cpu/simd.h lists them.
#pragma once

#include "cpu/simd/avx2_words.h"

namespace qrepack::cpu::QREPACK_ISA {

constexpr int kVectorRegisters = 16;

QREPACK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }

QREPACK_INLINE float sum_of(Floats floats) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(floats.v), _mm256_extractf128_ps(floats.v, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

template <class Code>
QREPACK_INLINE void numbers_of(const Byte* codes, Floats (&numbers)[2]) {
  if constexpr (std::is_same_v<Code, Int8>) {
    for (int i = 0; i < 2; ++i) numbers[i] = Floats::from_int8(codes + i * Floats::kSize);
  } else {
    constexpr int kShift = 8 - Code::kHalfShift;
    const auto all = [](int bits) { return _mm256_set1_epi16(short(bits)); };
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_lane(codes)), kShift);
    if constexpr (Code::kHalfShift > 0) {  // Otherwise the codes are the tops of fp16s, NaNs included.
      const __m256i nans =
          _mm256_cmpeq_epi16(_mm256_and_si256(halves, all(Code::kNanMask << kShift)), all(Code::kNanBits << kShift));
      halves = _mm256_or_si256(_mm256_and_si256(halves, all(0x8000 | 0x7F << kShift)), nans);
    }
    numbers[0].v = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    numbers[1].v = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  }
}

// A code stays at its place in the byte, and the scale makes up for that.
class GroupValues {
 public:
  QREPACK_INLINE void set(float scale, float shift, int first_bit, int bits) {
    mask_ = _mm256_set1_epi32(((1 << bits) - 1) << first_bit);
    scale_ = _mm256_set1_ps(scale * bit_cast<float>((127 - first_bit) << 23)), shift_ = _mm256_set1_ps(shift);
  }

  QREPACK_INLINE void look_up(const Byte* codes, Floats (&values)[2]) const {
    for (int i = 0; i < 2; ++i) {
      const __m256i fields = _mm256_and_si256(_mm256_cvtepu8_epi32(load_half_lane(codes + i * Floats::kSize)), mask_);
      values[i].v = _mm256_fmsub_ps(_mm256_cvtepi32_ps(fields), scale_, shift_);
    }
  }

 private:
  __m256i mask_;
  __m256 scale_, shift_;
};

// Left to itself, GCC puts off the additions of a tile until all its products exist, and then runs out of registers.
QREPACK_INLINE __m256i in_register(__m256i sums) {
#if defined(__GNUC__)
  __asm__("" : "+x"(sums));
#endif
  return sums;
}

struct Shorts {
  static constexpr int kSize = 16;
  __m256i v;

  static QREPACK_INLINE Shorts load(const Short* from) { return {Bytes::load(reinterpret_cast<const Byte*>(from)).v}; }
  static QREPACK_INLINE Shorts from_int8(const Byte* from) { return {_mm256_cvtepi8_epi16(load_lane(from))}; }
  static QREPACK_INLINE Shorts from_uint8(const Byte* from) { return {_mm256_cvtepu8_epi16(load_lane(from))}; }
  static QREPACK_INLINE Shorts pairs_of(const Short* pair) {
    return {_mm256_set1_epi32(load_element<std::int32_t>(reinterpret_cast<const Byte*>(pair), 0))};
  }
  QREPACK_INLINE Shorts masked(Short mask) const { return {_mm256_and_si256(v, _mm256_set1_epi16(mask))}; }
  QREPACK_INLINE Shorts shifted_right(int count) const { return {_mm256_srli_epi16(v, count)}; }
  QREPACK_INLINE void store(Short* to) const { Bytes{v}.store(reinterpret_cast<Byte*>(to)); }
};

QREPACK_INLINE Words add_products(Words sums, Shorts a, Shorts b) {
#if defined(QREPACK_VNNI_BASE)
  return {in_register(_mm256_dpwssd_avx_epi32(sums.v, a.v, b.v))};
#else
  return {in_register(_mm256_add_epi32(sums.v, _mm256_madd_epi16(a.v, b.v)))};
#endif
}
QREPACK_INLINE Words operator-(Words a, Words b) { return {_mm256_sub_epi32(a.v, b.v)}; }
QREPACK_INLINE Floats converted(Words words) { return {_mm256_cvtepi32_ps(words.v)}; }
QREPACK_INLINE void store_shorts(Words words, Short* to) {
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(words.v), _mm256_extracti128_si256(words.v, 1));
  store_lane(reinterpret_cast<Byte*>(to), shorts);
}

}  // namespace qrepack::cpu::QREPACK_ISA
