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

}  // namespace qrepack::cpu::portable
