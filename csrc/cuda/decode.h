// Turns the four codes of a word into the numbers that they stand for. See Note [Conversions on a GPU].
#pragma once

#include "codes.h"
#include "cuda/device.h"

namespace qrepack::cuda {

// The floats from 2^23 on are 1 apart, so a byte in the lowest place of one adds itself to it.
QREPACK_INLINE float byte_minus(Word bytes, int index, float offset) {
  return bit_cast<float>(pick_bytes(bytes, 0x4B000000, 0x7440 + index)) - (0x1p23f + offset);
}

// The Windows SDK defines NAN as a call of a host function, which a kernel cannot make.
QREPACK_INLINE float not_a_number() { return bit_cast<float>(0x7FC00000); }

// Sets the top bit of each byte that is a NaN which `numbers_of` would read as a number.
template <class Code>
QREPACK_INLINE Word hidden_nans(Word codes) {
  constexpr Word kMagnitudes = 0x7F7F7F7F, kSigns = 0x80808080;
  if constexpr (std::is_same_v<Code, E4M3>) return ((codes & kMagnitudes) + 0x01010101) & kSigns;
  if constexpr (std::is_same_v<Code, E4M3Fnuz>) return codes & ~((codes & kMagnitudes) + kMagnitudes) & kSigns;
  return 0;
}

// The numbers must still be multiplied by factor_of<Code>().
template <class Code>
QREPACK_INLINE void numbers_of(Word codes, float* numbers) {
  if constexpr (std::is_same_v<Code, Unsigned> || std::is_same_v<Code, Int8>) {
    constexpr bool kIsSigned = std::is_same_v<Code, Int8>;
    QREPACK_UNROLL
    for (int i = 0; i < 4; ++i) numbers[i] = byte_minus(kIsSigned ? codes ^ 0x80808080 : codes, i, kIsSigned ? 128 : 0);
  } else {  // This is Float8::as_half, on two codes at a time.
    QREPACK_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Word tops = i == 0 ? codes << 8 : codes;
      const Run<Word, 1> halves = {{(tops & 0x80008000) | (tops & 0x7F007F00) >> Code::kHalfShift}};
      numbers[i] = value_in<Float16>(halves, 0), numbers[i + 2] = value_in<Float16>(halves, 1);
    }
  }
}

}  // namespace qrepack::cuda
