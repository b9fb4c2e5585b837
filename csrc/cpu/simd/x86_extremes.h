// The least and the greatest of some floats, for AVX2 and AVX-512 alike.
#pragma once

#include <immintrin.h>

#include "codes.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class Bits>
QREPACK_INLINE Bits least_element(__m256i vector) {
  const __m128i low = _mm256_castsi256_si128(vector), high = _mm256_extracti128_si256(vector, 1);
  if constexpr (sizeof(Bits) == 2) return Bits(_mm_cvtsi128_si32(_mm_minpos_epu16(_mm_min_epu16(low, high))));
  const __m128i four = _mm_min_epu32(low, high), two = _mm_min_epu32(four, _mm_shuffle_epi32(four, 0x4E));
  return Bits(_mm_cvtsi128_si32(_mm_min_epu32(two, _mm_shuffle_epi32(two, 0xB1))));
}

template <class Bits>
QREPACK_INLINE Extremes<Bits> extremes_of_vectors(const Byte* from, Index vectors) {
  constexpr bool kShort = sizeof(Bits) == 2;
  const auto load = [=](Index i) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + i); };
  __m256i least = load(0), greatest = least, greatest_signed = least;
  for (Index i = 1; i < vectors; ++i) {
    const __m256i next = load(i);
    least = kShort ? _mm256_min_epu16(least, next) : _mm256_min_epu32(least, next);
    greatest = kShort ? _mm256_max_epu16(greatest, next) : _mm256_max_epu32(greatest, next);
    greatest_signed = kShort ? _mm256_max_epi16(greatest_signed, next) : _mm256_max_epi32(greatest_signed, next);
  }
  const __m256i ones = _mm256_set1_epi32(-1), magnitudes = _mm256_set1_epi32(kShort ? 0x7FFF7FFF : 0x7FFFFFFF);
  return {least_element<Bits>(least), Bits(~least_element<Bits>(_mm256_xor_si256(greatest, ones))),
          Bits(~least_element<Bits>(_mm256_xor_si256(greatest_signed, magnitudes)))};
}

}  // namespace qrepack::cpu::QREPACK_ISA
