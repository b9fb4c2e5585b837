// The AVX-512 operations of the kernels that gain from wider vectors: the matmul, and quantizing. The kernels that move
// bytes are bound by the memory, and keep to AVX2. cpu/simd.h lists the operations.
#pragma once

// GCC 12 warns of the placeholders inside its own AVX-512 header.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include <type_traits>

#include "cpu/simd/x86_extremes.h"

namespace qrepack::cpu::QREPACK_ISA {

constexpr int kVectorRegisters = 32;

QREPACK_INLINE __m128i load_16(const Byte* from) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)); }
QREPACK_INLINE __m256i load_32(const Byte* from) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)); }

// The top halves are the nearest bfloat16s. A NaN made from bf16 inputs has no low bits, so it stays a NaN.
QREPACK_INLINE __m512i bumped_to_bfloat16(__m512 floats) {
  const __m512i bits = _mm512_castps_si512(floats);
  const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  return _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), odd);
}

// Half of a vector, since a group may have as few as 32 codes.
struct Bytes {
  static constexpr int kSize = 32;
  __m256i v;

  static QREPACK_INLINE Bytes load(const Byte* from) { return {load_32(from)}; }
  QREPACK_INLINE void store(Byte* to) const { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), v); }
};

struct Floats {
  static constexpr int kSize = 16;
  __m512 v;

  static QREPACK_INLINE Floats all(float value) { return {_mm512_set1_ps(value)}; }

  template <class T>
  static QREPACK_INLINE Floats load(const Byte* from) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32(from)), 16))};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {_mm512_cvtph_ps(load_32(from))};
    } else {
      return {_mm512_loadu_ps(from)};
    }
  }

  template <class T>
  QREPACK_INLINE Floats rounded() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {_mm512_castsi512_ps(_mm512_and_si512(bumped_to_bfloat16(v), _mm512_set1_epi32(-0x10000)))};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {_mm512_cvtph_ps(_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT))};
    } else {
      return *this;
    }
  }

  template <class T>
  QREPACK_INLINE void store(Byte* to) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      Bytes{_mm512_cvtepi32_epi16(_mm512_srli_epi32(bumped_to_bfloat16(v), 16))}.store(to);
    } else if constexpr (std::is_same_v<T, Float16>) {
      Bytes{_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)}.store(to);
    } else {
      _mm512_storeu_ps(to, v);
    }
  }
};

QREPACK_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.v, b.v)}; }
QREPACK_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.v, b.v)}; }
QREPACK_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.v, b.v)}; }
QREPACK_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.v, b.v)}; }
QREPACK_INLINE Floats lesser_of(Floats a, Floats b) { return {_mm512_min_ps(a.v, b.v)}; }
QREPACK_INLINE Floats greater_of(Floats a, Floats b) { return {_mm512_max_ps(a.v, b.v)}; }
QREPACK_INLINE Floats without_nans(Floats a) {
  return {_mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a.v, a.v, _CMP_ORD_Q), a.v)};
}
QREPACK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
QREPACK_INLINE float sum_of(Floats floats) { return _mm512_reduce_add_ps(floats.v); }

struct Words {
  __m512i v;

  static QREPACK_INLINE Words all(std::int32_t value) { return {_mm512_set1_epi32(value)}; }
  static QREPACK_INLINE Words bits_of(Floats floats) { return {_mm512_castps_si512(floats.v)}; }
  static QREPACK_INLINE Words nearest(Floats floats) { return {_mm512_cvtps_epi32(floats.v)}; }
  QREPACK_INLINE Floats as_floats() const { return {_mm512_castsi512_ps(v)}; }
  template <int Count>
  QREPACK_INLINE Words shifted_right() const {
    return {_mm512_srai_epi32(v, Count)};
  }
};

QREPACK_INLINE Words operator+(Words a, Words b) { return {_mm512_add_epi32(a.v, b.v)}; }
QREPACK_INLINE Words operator&(Words a, Words b) { return {_mm512_and_si512(a.v, b.v)}; }
QREPACK_INLINE Words greater_of(Words a, Words b) { return {_mm512_max_epi32(a.v, b.v)}; }

QREPACK_INLINE Bytes saturated(const Words (&words)[2]) {
  // The packs work inside lanes, so the runs of four bytes are put in order afterwards.
  const __m512i shorts = _mm512_packs_epi32(words[0].v, words[1].v);
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0);
  return {_mm512_castsi512_si256(_mm512_permutexvar_epi32(order, _mm512_packs_epi16(shorts, shorts)))};
}

template <bool ForZeroToo>
QREPACK_INLINE Bytes with_signs(Bytes codes, Bytes signs) {
  const __m256i kept = ForZeroToo ? signs.v : _mm256_maskz_mov_epi8(_mm256_test_epi8_mask(codes.v, codes.v), signs.v);
  return {_mm256_or_si256(codes.v, _mm256_and_si256(kept, _mm256_set1_epi8(-128)))};
}

QREPACK_INLINE Bytes stacked(Bytes low, Bytes high, int first_bit) {
  return {_mm256_or_si256(low.v, _mm256_slli_epi16(high.v, first_bit))};
}

template <class Code>
QREPACK_INLINE void numbers_of(const Byte* codes, Floats (&numbers)[2]) {
  if constexpr (std::is_same_v<Code, Int8>) {
    for (int i = 0; i < 2; ++i) numbers[i].v = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_16(codes + 16 * i)));
  } else {
    constexpr int kShift = 8 - Code::kHalfShift;
    const auto all = [](int bits) { return _mm512_set1_epi16(short(bits)); };
    __m512i halves = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load_32(codes)), kShift);
    if constexpr (Code::kHalfShift > 0) {  // Otherwise the codes are the tops of fp16s, NaNs included.
      const __mmask32 nans = _mm512_cmpeq_epi16_mask(_mm512_and_si512(halves, all(Code::kNanMask << kShift)),
                                                     all(Code::kNanBits << kShift));
      halves = _mm512_mask_mov_epi16(_mm512_and_si512(halves, all(0x8000 | 0x7F << kShift)), nans, all(0x7E00));
    }
    numbers[0].v = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
    numbers[1].v = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1));
  }
}

// The 16 values of a group fill one vector, and a permute, which reads only the low 4 bits of an index, finds them.
class GroupValues {
 public:
  QREPACK_INLINE void set(float scale, float shift, int first_bit, int bits) {
    const __m512i indices = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512 codes = _mm512_cvtepi32_ps(_mm512_and_si512(indices, _mm512_set1_epi32((1 << bits) - 1)));
    table_ = _mm512_fmsub_ps(codes, _mm512_set1_ps(scale), _mm512_set1_ps(shift));
    first_bit_ = _mm512_set1_epi32(first_bit);
  }

  QREPACK_INLINE void look_up(const Byte* codes, Floats (&values)[2]) const {
    for (int i = 0; i < 2; ++i) {
      const __m512i indices = _mm512_srlv_epi32(_mm512_cvtepu8_epi32(load_16(codes + 16 * i)), first_bit_);
      values[i].v = _mm512_permutexvar_ps(indices, table_);
    }
  }

 private:
  __m512 table_;
  __m512i first_bit_;
};

// Left to itself, GCC puts off the additions of a tile until all its products exist, and then runs out of registers.
QREPACK_INLINE __m512i in_register(__m512i sums) {
#if defined(__GNUC__)
  __asm__("" : "+v"(sums));
#endif
  return sums;
}

struct Shorts {
  static constexpr int kSize = 32;
  __m512i v;

  static QREPACK_INLINE Shorts load(const Short* from) { return {_mm512_loadu_si512(from)}; }
  static QREPACK_INLINE Shorts from_int8(const Byte* from) { return {_mm512_cvtepi8_epi16(load_32(from))}; }
  static QREPACK_INLINE Shorts from_uint8(const Byte* from) { return {_mm512_cvtepu8_epi16(load_32(from))}; }
  static QREPACK_INLINE Shorts pairs_of(const Short* pair) {
    return {_mm512_set1_epi32(load_element<std::int32_t>(reinterpret_cast<const Byte*>(pair), 0))};
  }
  QREPACK_INLINE Shorts masked(Short mask) const { return {_mm512_and_si512(v, _mm512_set1_epi16(mask))}; }
  QREPACK_INLINE Shorts shifted_right(int count) const { return {_mm512_srl_epi16(v, _mm_cvtsi32_si128(count))}; }
  QREPACK_INLINE void store(Short* to) const { _mm512_storeu_si512(to, v); }
};

QREPACK_INLINE Words add_products(Words sums, Shorts a, Shorts b) {
#if defined(QREPACK_VNNI_BASE)
  return {in_register(_mm512_dpwssd_epi32(sums.v, a.v, b.v))};
#else
  return {in_register(_mm512_add_epi32(sums.v, _mm512_madd_epi16(a.v, b.v)))};
#endif
}
QREPACK_INLINE Words operator-(Words a, Words b) { return {_mm512_sub_epi32(a.v, b.v)}; }
QREPACK_INLINE Floats converted(Words words) { return {_mm512_cvtepi32_ps(words.v)}; }
QREPACK_INLINE void store_shorts(Words words, Short* to) {
  Bytes{_mm512_cvtepi32_epi16(words.v)}.store(reinterpret_cast<Byte*>(to));
}

}  // namespace qrepack::cpu::QREPACK_ISA
