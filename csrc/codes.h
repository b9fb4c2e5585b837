// The kinds of code that a weight is quantized to.
#pragma once

#include <type_traits>

#include "floats.h"

namespace qrepack {

enum class CodeType { kUnsigned, kInt8, kE4M3, kE4M3Fnuz, kE5M2 };

// Codes of 2 or 4 bits, which count up from the least value of their group.
struct Unsigned {};

struct Int8 {};

// A float8 is the top of an fp16, moved down by `kHalfShift` bits. Their subnormals line up, so as_half is exact.
template <int MantissaBits, int Bias, int NanMask, int NanBits>
struct Float8 {
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kHalfShift = MantissaBits - 2;
  static constexpr float kHalfFactor = 1 << (15 - Bias);
  // Where the fp16 would be a number, a byte is NaN if its kNanMask bits are kNanBits.
  static constexpr int kNanMask = NanMask, kNanBits = NanBits;
  // A byte is NaN or infinite if its kSpecialMask bits are those of kNanBits. Only e5m2 has infinities.
  static constexpr int kSpecialMask = MantissaBits == 2 ? 0x7C : NanMask;
  static constexpr bool kHasNegativeZero = NanBits != 0x80;
  static constexpr std::int32_t kLeastNormal = (128 - Bias) << 23;  // As the bits of a float.

  // The fp16 whose value is the code's, divided by kHalfFactor.
  static QREPACK_INLINE Float16::Bits as_half(Byte code) {
    const int nan = (code & kNanMask) == kNanBits ? 0x7E00 : 0;
    return Float16::Bits((code & 0x80) << 8 | (code & 0x7F) << (8 - kHalfShift) | nan);
  }
};

using E4M3 = Float8<3, 7, 0x7F, 0x7F>;
using E4M3Fnuz = Float8<3, 8, 0xFF, 0x80>;
using E5M2 = Float8<2, 15, 0x7F, 0x7F>;

// A float8 is decoded through an fp16, whose value must be multiplied by this.
template <class Code>
QREPACK_INLINE constexpr float factor_of() {
  if constexpr (std::is_same_v<Code, Unsigned> || std::is_same_v<Code, Int8>) {
    return 1;
  } else {
    return Code::kHalfFactor;
  }
}

template <class Visitor>
QREPACK_INLINE void visit_code_type(CodeType type, Visitor&& visitor) {
  if (type == CodeType::kUnsigned) return visitor(Unsigned{});
  if (type == CodeType::kInt8) return visitor(Int8{});
  if (type == CodeType::kE4M3) return visitor(E4M3{});
  if (type == CodeType::kE4M3Fnuz) return visitor(E4M3Fnuz{});
  return visitor(E5M2{});
}

// Note [Quantizing]
// The kernels repeat the arithmetic of quanto's `freeze`, where `rn` rounds to the weight's float type:
//
//     8 bits:       scale = rn(max |x| / top)                            quotient = rn(x / scale)
//     2 or 4 bits:  scale = rn(rn(max x - min x) / top), shift = -min x  quotient = rn(rn(x + shift) / scale)
//
// The code is the one nearest to the quotient, with ties to even. A quotient of NaN, as in a row of zeros, gets code 0.
// A group with a value that is not finite gets the scale NaN, which no other group does.
struct CodeRange {
  float bottom, top;
};

QREPACK_INLINE CodeRange code_range(CodeType type, int bits) {
  if (type == CodeType::kUnsigned) return {0, float((1 << bits) - 1)};
  if (type == CodeType::kInt8) return {-128, 127};
  const float top = type == CodeType::kE4M3 ? 448.0f : type == CodeType::kE4M3Fnuz ? 240.0f : 57344.0f;
  return {-top, top};
}

// With an ordinary scale nothing overflows, no quotient is NaN, and the reciprocal is a normal float.
QREPACK_INLINE bool is_ordinary(float scale) { return scale >= 0x1p-126f && scale <= 0x1p100f; }

// Note [Rounding to float8]
// Take the power of two at or below a magnitude, but at least the least normal float8. Floats just above 2^(23 - m)
// times that power are as far apart as the float8s of m mantissa bits around the magnitude. So adding that number
// rounds the magnitude, and the sum's low bits count the steps. The power's exponent gives the rest of the code.

// The least and the greatest of some floats, from three integer comparisons of their bits. A NaN ends up as one of
// them.
template <class Bits>
struct Extremes {
  static constexpr Bits kSign = Bits(Bits{1} << (8 * sizeof(Bits) - 1));

  Bits least = Bits(~Bits{0}), greatest = 0;
  Bits greatest_flipped = 0;  // With the sign bit flipped, which puts positive floats above negative ones.

  QREPACK_INLINE void add(Bits bits) { add({bits, bits, Bits(bits ^ kSign)}); }

  QREPACK_INLINE void add(Extremes other) {
    least = other.least < least ? other.least : least;
    greatest = other.greatest > greatest ? other.greatest : greatest;
    greatest_flipped = other.greatest_flipped > greatest_flipped ? other.greatest_flipped : greatest_flipped;
  }

  QREPACK_INLINE Bits low() const { return greatest & kSign ? greatest : least; }
  QREPACK_INLINE Bits high() const { return greatest_flipped & kSign ? Bits(greatest_flipped ^ kSign) : least; }
};

}  // namespace qrepack
