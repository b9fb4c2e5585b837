// The operations that the matmul adds, in standard C++. cpu/simd.h lists them.
#pragma once

#include "cpu/simd/portable_words.h"

namespace qrepack::cpu::portable {

constexpr int kVectorRegisters = 16;

QREPACK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
QREPACK_INLINE float sum_of(Floats floats) { return floats.v; }

// Without vector instructions, a table is faster than any arithmetic.
template <class Code>
struct NumberTable {
  float numbers[256];

  NumberTable() {
    for (int code = 0; code < 256; ++code) {
      if constexpr (std::is_same_v<Code, Int8>) {
        numbers[code] = float(std::int8_t(code));
      } else {
        numbers[code] = Float16::widen(Code::as_half(Byte(code)));
      }
    }
  }
};

template <class Code>
const NumberTable<Code> kNumberTable;

template <class Code>
QREPACK_INLINE void numbers_of(const Byte* codes, Floats (&numbers)[2]) {
  for (int i = 0; i < 2; ++i) numbers[i].v = kNumberTable<Code>.numbers[codes[i]];
}

class GroupValues {
 public:
  QREPACK_INLINE void set(float scale, float shift, int first_bit, int bits) {
    first_bit_ = first_bit;
    for (int code = 0; code < 16; ++code) table_[code] = scale * float(code & ((1 << bits) - 1)) - shift;
  }

  QREPACK_INLINE void look_up(const Byte* codes, Floats (&values)[2]) const {
    for (int i = 0; i < 2; ++i) values[i].v = table_[codes[i] >> first_bit_ & 15];
  }

 private:
  float table_[16];
  int first_bit_;
};

// Compilers know the loop of add_products as a dot product, and vectorise it if it is this long.
struct Shorts {
  static constexpr int kSize = 32;
  Short v[kSize];

  static QREPACK_INLINE Shorts load(const Short* from) {
    return load_element<Shorts>(reinterpret_cast<const Byte*>(from), 0);
  }
  static QREPACK_INLINE Shorts from_int8(const Byte* from) {
    Shorts result;
    for (int i = 0; i < kSize; ++i) result.v[i] = std::int8_t(from[i]);
    return result;
  }
  static QREPACK_INLINE Shorts from_uint8(const Byte* from) {
    Shorts result;
    for (int i = 0; i < kSize; ++i) result.v[i] = from[i];
    return result;
  }
  QREPACK_INLINE Shorts masked(Short mask) const {
    Shorts result;
    for (int i = 0; i < kSize; ++i) result.v[i] = v[i] & mask;
    return result;
  }
};

QREPACK_INLINE Words add_products(Words sums, const Shorts& a, const Shorts& b) {
  for (int i = 0; i < Shorts::kSize; ++i) sums.v += a.v[i] * b.v[i];
  return sums;
}
QREPACK_INLINE Words operator-(Words a, Words b) { return {a.v - b.v}; }
QREPACK_INLINE Floats converted(Words words) { return {float(words.v)}; }
QREPACK_INLINE void store_shorts(Words words, Short* to) { *to = Short(words.v); }

}  // namespace qrepack::cpu::portable
