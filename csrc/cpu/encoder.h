// The floats of one group to its codes. See Note [Quantizing].
#pragma once

#include "cpu/simd.h"

namespace qrepack::cpu::QREPACK_ISA {

QREPACK_INLINE Floats magnitude_of(Floats values) {
  return (Words::bits_of(values) & Words::all(0x7FFFFFFF)).as_floats();
}

template <class T, class Code, bool IsOrdinary>
struct Encoder {
  static constexpr Index kBytes = sizeof(typename T::Bits);

  Floats scale, reciprocal, shift, bottom, top;

  // Writes `count` codes. From any first bit but 0, they join the codes that are there. Prefetches `ahead` bytes on.
  QREPACK_INLINE void write(const Byte* from, Index count, Index ahead, Byte* to, int first_bit) const {
    Index i = 0;
    for (; i + Bytes::kSize <= count; i += Bytes::kSize) {
      prefetch_range(address_of(from) + i * kBytes + ahead, Bytes::kSize * kBytes);
      const Bytes codes = encode(from + i * kBytes);
      (kIsUnsigned && first_bit > 0 ? stacked(Bytes::load(to + i), codes, first_bit) : codes).store(to + i);
    }
    if (i == count) return;
    // The padding repeats a value of the group, so that its quotients are in range too.
    Byte last_values[Bytes::kSize * kBytes], last_codes[Bytes::kSize];
    for (Index j = 0; j < Bytes::kSize; ++j)
      store_element(last_values, j, load_element<typename T::Bits>(from, lesser(i + j, count - 1)));
    encode(last_values).store(last_codes);
    for (const Byte* code = last_codes; i < count; ++i, ++code)
      to[i] = first_bit > 0 ? Byte(to[i] | *code << first_bit) : *code;
  }

 private:
  static constexpr bool kIsUnsigned = std::is_same_v<Code, Unsigned>;
  static constexpr bool kIsFloat8 = !kIsUnsigned && !std::is_same_v<Code, Int8>;
  static constexpr bool kIsQuick = IsOrdinary && std::is_same_v<T, BFloat16>;
  // A scale that is subnormal in its own type is coarse, so that quotients can pass the top code by half.
  static constexpr bool kMayPassTop = IsOrdinary && std::is_same_v<T, Float16>;
  static constexpr int kVectors = Bytes::kSize / Floats::kSize;

  QREPACK_INLINE Bytes encode(const Byte* from) const {
    [[maybe_unused]] Words codes[kVectors], signs[kVectors];
    for (int i = 0; i < kVectors; ++i) {
      const Floats values = Floats::load<T>(from + i * Floats::kSize * kBytes);
      if constexpr (kIsUnsigned) {
        codes[i] = Words::nearest(capped(quotient(shifted(values))));
      } else if constexpr (kIsFloat8) {
        signs[i] = Words::bits_of(IsOrdinary ? values : quotient(values));
        codes[i] = float8_of(capped(quotient<0x7FFFFFFF>(values)));
      } else {
        codes[i] = Words::nearest(quotient(values));
      }
    }
    if constexpr (kIsFloat8) return with_signs<Code::kHasNegativeZero>(saturated(codes), saturated(signs));
    return saturated(codes);
  }

  QREPACK_INLINE Floats capped(Floats quotient) const { return kMayPassTop ? lesser_of(quotient, top) : quotient; }

  QREPACK_INLINE Floats shifted(Floats values) const {
    const Floats sum = values + shift;
    if constexpr (!kIsQuick) return sum.rounded<T>();
    // Veltkamp's split keeps the top 8 bits, rounded to nearest even.
    const Floats spread = sum * Floats::all(0x10001);
    return spread - (spread - sum);
  }

  // The bits of the rounded quotient that are in the mask.
  template <std::int32_t Mask = -1>
  QREPACK_INLINE Floats quotient(Floats values) const {
    if constexpr (kIsQuick) {
      // A quotient of two 8-bit significands is at least 2^-17 of itself away from any tie between two bfloat16s. The
      // product is within 2^-23 of it, so it rounds the same way, and the rounding need not look for ties.
      return ((Words::bits_of(values * reciprocal) + Words::all(0x8000)) & Words::all(Mask & -0x10000)).as_floats();
    }
    Floats rounded = (values / scale).rounded<T>();
    if constexpr (!IsOrdinary) rounded = greater_of(lesser_of(without_nans(rounded), top), bottom);
    return (Words::bits_of(rounded) & Words::all(Mask)).as_floats();
  }

  // See Note [Rounding to float8]. The steps start from an offset, which cancels the exponent of the least base.
  static QREPACK_INLINE Words float8_of(Floats magnitude) {
    constexpr std::int32_t kDropped = 23 - Code::kMantissaBits, kLift = kDropped << 23;
    constexpr std::int32_t kOffset = -((Code::kLeastNormal + kLift) >> kDropped) & 0x7F;
    const Words power = greater_of(Words::bits_of(magnitude) & Words::all(0x7F800000), Words::all(Code::kLeastNormal));
    const Words sum = Words::bits_of(magnitude + (power + Words::all(kLift + kOffset)).as_floats());
    return (sum + sum.shifted_right<kDropped>()) & Words::all(0x7F);
  }
};

}  // namespace qrepack::cpu::QREPACK_ISA
