// The operations that quantizing adds, in standard C++. cpu/simd.h lists them.
#pragma once

#include "cpu/simd/portable.h"

namespace qrepack::cpu::portable {

struct Words {
  std::int32_t v;

  static QREPACK_INLINE Words all(std::int32_t value) { return {value}; }
  static QREPACK_INLINE Words bits_of(Floats floats) { return {bit_cast<std::int32_t>(floats.v)}; }
  static QREPACK_INLINE Words nearest(Floats floats) { return {nearest_integer(floats.v)}; }
  QREPACK_INLINE Floats as_floats() const { return {bit_cast<float>(v)}; }
  template <int Count>
  QREPACK_INLINE Words shifted_right() const {
    return {v >> Count};
  }
};

QREPACK_INLINE Words operator+(Words a, Words b) { return {a.v + b.v}; }
QREPACK_INLINE Words operator&(Words a, Words b) { return {a.v & b.v}; }
QREPACK_INLINE Words greater_of(Words a, Words b) { return {a.v > b.v ? a.v : b.v}; }

QREPACK_INLINE Floats operator+(Floats a, Floats b) { return {a.v + b.v}; }
QREPACK_INLINE Floats operator/(Floats a, Floats b) { return {a.v / b.v}; }
QREPACK_INLINE Floats lesser_of(Floats a, Floats b) { return {a.v < b.v ? a.v : b.v}; }
QREPACK_INLINE Floats greater_of(Floats a, Floats b) { return {a.v > b.v ? a.v : b.v}; }
QREPACK_INLINE Floats without_nans(Floats a) { return {a.v == a.v ? a.v : 0}; }

QREPACK_INLINE Bytes saturated(const Words (&words)[Bytes::kSize]) {
  Bytes result;
  for (int i = 0; i < Bytes::kSize; ++i) {
    const std::int32_t word = words[i].v < -128 ? -128 : words[i].v;
    result.v[i] = Byte(word > 127 ? 127 : word);
  }
  return result;
}

template <bool ForZeroToo>
QREPACK_INLINE Bytes with_signs(Bytes codes, Bytes signs) {
  for (int i = 0; i < Bytes::kSize; ++i) codes.v[i] |= ForZeroToo || codes.v[i] != 0 ? signs.v[i] & 0x80 : 0;
  return codes;
}

QREPACK_INLINE Bytes stacked(Bytes low, Bytes high, int first_bit) {
  Bytes result;
  for (int i = 0; i < Bytes::kSize; ++i) result.v[i] = Byte(low.v[i] | high.v[i] << first_bit);
  return result;
}

template <class Bits>
QREPACK_INLINE Extremes<Bits> extremes_of_vectors(const Byte* from, Index vectors) {
  Extremes<Bits> extremes;
  for (Index i = 0; i < vectors * Index{Bytes::kSize / sizeof(Bits)}; ++i) extremes.add(load_element<Bits>(from, i));
  return extremes;
}

}  // namespace qrepack::cpu::portable
