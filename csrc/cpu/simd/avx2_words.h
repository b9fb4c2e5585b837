// The AVX2 operations that quantizing adds. cpu/simd.h lists them.
#pragma once

#include "cpu/simd/avx2.h"
#include "cpu/simd/x86_extremes.h"

namespace qrepack::cpu::QREPACK_ISA {

struct Words {
  __m256i v;

  static QREPACK_INLINE Words all(std::int32_t value) { return {_mm256_set1_epi32(value)}; }
  static QREPACK_INLINE Words bits_of(Floats floats) { return {_mm256_castps_si256(floats.v)}; }
  static QREPACK_INLINE Words nearest(Floats floats) { return {_mm256_cvtps_epi32(floats.v)}; }
  QREPACK_INLINE Floats as_floats() const { return {_mm256_castsi256_ps(v)}; }
  template <int Count>
  QREPACK_INLINE Words shifted_right() const {
    return {_mm256_srai_epi32(v, Count)};
  }
};

QREPACK_INLINE Words operator+(Words a, Words b) { return {_mm256_add_epi32(a.v, b.v)}; }
QREPACK_INLINE Words operator&(Words a, Words b) { return {_mm256_and_si256(a.v, b.v)}; }
QREPACK_INLINE Words greater_of(Words a, Words b) { return {_mm256_max_epi32(a.v, b.v)}; }

QREPACK_INLINE Floats operator+(Floats a, Floats b) { return {_mm256_add_ps(a.v, b.v)}; }
QREPACK_INLINE Floats operator/(Floats a, Floats b) { return {_mm256_div_ps(a.v, b.v)}; }
QREPACK_INLINE Floats lesser_of(Floats a, Floats b) { return {_mm256_min_ps(a.v, b.v)}; }
QREPACK_INLINE Floats greater_of(Floats a, Floats b) { return {_mm256_max_ps(a.v, b.v)}; }
QREPACK_INLINE Floats without_nans(Floats a) { return {_mm256_and_ps(a.v, _mm256_cmp_ps(a.v, a.v, _CMP_ORD_Q))}; }

QREPACK_INLINE Bytes saturated(const Words (&words)[4]) {
  // The packs work inside lanes, so the runs of four bytes are put in order afterwards.
  const __m256i mixed =
      _mm256_packs_epi16(_mm256_packs_epi32(words[0].v, words[1].v), _mm256_packs_epi32(words[2].v, words[3].v));
  return {_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))};
}

template <bool ForZeroToo>
QREPACK_INLINE Bytes with_signs(Bytes codes, Bytes signs) {
  const __m256i kept =
      ForZeroToo ? signs.v : _mm256_andnot_si256(_mm256_cmpeq_epi8(codes.v, _mm256_setzero_si256()), signs.v);
  return {_mm256_or_si256(codes.v, _mm256_and_si256(kept, _mm256_set1_epi8(-128)))};
}

QREPACK_INLINE Bytes stacked(Bytes low, Bytes high, int first_bit) {
  return {_mm256_or_si256(low.v, _mm256_slli_epi16(high.v, first_bit))};
}

}  // namespace qrepack::cpu::QREPACK_ISA
