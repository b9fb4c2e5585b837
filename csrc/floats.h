// The float types of scales. narrow() rounds to nearest even, and keeps subnormals and the sign of zero.
#pragma once

#include <cstring>

#include "common.h"

namespace qrepack {

enum class FloatType { kBFloat16, kFloat16, kFloat32 };

QREPACK_INLINE constexpr Index size_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

template <class To, class From>
QREPACK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  using Bits = std::uint16_t;

  static QREPACK_INLINE float widen(Bits bits) { return bit_cast<float>(std::uint32_t{bits} << 16); }

  static QREPACK_INLINE Bits narrow(float value) {
    const auto bits = bit_cast<std::uint32_t>(value);
    return value != value ? Bits{0x7FC0} : Bits((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
  }
};

struct Float16 {
  using Bits = std::uint16_t;
  static constexpr std::uint32_t kBiasDifference = (127 - 15) << 23;

  static QREPACK_INLINE float widen(Bits bits) {
    const std::uint32_t sign = std::uint32_t(bits & 0x8000) << 16;
    const std::uint32_t magnitude = bits & 0x7FFF;
    if (magnitude >= 0x7C00) return bit_cast<float>(sign | 0x7F800000 | (magnitude << 13));
    if (magnitude >= 0x0400) return bit_cast<float>(sign | ((magnitude << 13) + kBiasDifference));
    return bit_cast<float>(sign | bit_cast<std::uint32_t>(float(magnitude) * 0x1p-24f));
  }

  static QREPACK_INLINE Bits narrow(float value) {
    const std::uint32_t sign = (bit_cast<std::uint32_t>(value) >> 16) & 0x8000;
    const std::uint32_t magnitude = bit_cast<std::uint32_t>(value) & 0x7FFFFFFF;
    if (value != value) return 0x7E00;
    if (magnitude >= bit_cast<std::uint32_t>(65536.0f)) return Bits(sign | 0x7C00);
    if (magnitude >= bit_cast<std::uint32_t>(0x1p-14f)) {
      return Bits(sign | ((magnitude - kBiasDifference + 0xFFF + ((magnitude >> 13) & 1)) >> 13));
    }
    // Floats just above 0.5 are 2^-24 apart, like fp16's subnormals, so the addition does the rounding.
    return Bits(sign | (bit_cast<std::uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7FF));
  }
};

struct Float32 {
  using Bits = std::uint32_t;

  static QREPACK_INLINE float widen(Bits bits) { return bit_cast<float>(bits); }
  static QREPACK_INLINE Bits narrow(float value) { return bit_cast<Bits>(value); }
};

template <class Visitor>
QREPACK_INLINE void visit_float_type(FloatType type, Visitor&& visitor) {
  if (type == FloatType::kBFloat16) return visitor(BFloat16{});
  if (type == FloatType::kFloat16) return visitor(Float16{});
  return visitor(Float32{});
}

// The integer nearest to a value under 2^22, with ties to even. Floats near 1.5 * 2^23 are 1 apart, so the sum rounds.
QREPACK_INLINE std::int32_t nearest_integer(float value) {
  return bit_cast<std::int32_t>(value + 0x1.8p23f) - bit_cast<std::int32_t>(0x1.8p23f);
}

// Tensors from a mapped file need not be aligned, so elements are copied, never dereferenced.
template <class T>
QREPACK_INLINE T load_element(const Byte* array, Index index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
QREPACK_INLINE void store_element(Byte* array, Index index, T value) {
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
}

}  // namespace qrepack
