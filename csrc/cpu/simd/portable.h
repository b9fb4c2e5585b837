// Standard C++ only, in fixed-size loops that compilers can vectorise for the target's baseline.
#pragma once

#include <type_traits>

#include "codes.h"

namespace qrepack::cpu::portable {

struct Bytes {
  static constexpr int kSize = 16;
  static constexpr bool kCanStream = false;
  Byte v[kSize];

  static QREPACK_INLINE Bytes load(const Byte* from) { return load_element<Bytes>(from, 0); }
  static QREPACK_INLINE Bytes load_lanes(const Byte* from, Index) { return load(from); }
  QREPACK_INLINE void store(Byte* to) const { std::memcpy(to, v, kSize); }
  QREPACK_INLINE void store_lanes(Byte* to, Index) const { store(to); }

  QREPACK_INLINE Bytes flipped(Byte bits) const {
    Bytes result;
    for (int i = 0; i < kSize; ++i) result.v[i] = v[i] ^ bits;
    return result;
  }

  QREPACK_INLINE Bytes evens_first() const {
    Bytes result;
    for (int i = 0; i < kSize / 2; ++i) result.v[i] = v[2 * i], result.v[kSize / 2 + i] = v[2 * i + 1];
    return result;
  }

  QREPACK_INLINE Bytes field(int first, int width) const {
    const std::uint64_t mask = 0x0101010101010101u * ((1u << width) - 1);
    Bytes result;
    for (int i = 0; i < 2; ++i) store_element(result.v, i, (load_element<std::uint64_t>(v, i) >> first) & mask);
    return result;
  }
};

QREPACK_INLINE Bytes join_nibbles(Bytes low, Bytes high) {
  Bytes result;
  for (int i = 0; i < Bytes::kSize; ++i) result.v[i] = Byte(low.v[i] | high.v[i] << 4);
  return result;
}

template <int Width>
QREPACK_INLINE Bytes zip_half(Bytes a, Bytes b, int half) {
  using Element = std::conditional_t<Width <= 2, std::conditional_t<Width == 1, Byte, std::uint16_t>,
                                     std::conditional_t<Width == 4, std::uint32_t, std::uint64_t>>;
  static_assert(sizeof(Element) == Width);
  Byte both[2 * Bytes::kSize];
  for (int i = 0; i < Bytes::kSize / Width; ++i) {
    store_element(both, 2 * i, load_element<Element>(a.v, i));
    store_element(both, 2 * i + 1, load_element<Element>(b.v, i));
  }
  return load_element<Bytes>(both, half);
}

template <int Width>
QREPACK_INLINE Bytes zip_low(Bytes a, Bytes b) {
  return zip_half<Width>(a, b, 0);
}

template <int Width>
QREPACK_INLINE Bytes zip_high(Bytes a, Bytes b) {
  return zip_half<Width>(a, b, 1);
}

struct Floats {
  static constexpr int kSize = 1;
  float v;

  static QREPACK_INLINE Floats all(float value) { return {value}; }
  static QREPACK_INLINE Floats from_codes(const Byte* from) { return {float(*from)}; }
  static QREPACK_INLINE Floats from_int8(const Byte* from) { return {float(std::int8_t(*from))}; }
  template <class Code>
  static QREPACK_INLINE Floats from_float8(const Byte* from) {
    return {Float16::widen(Code::as_half(*from)) * Code::kHalfFactor};
  }

  template <class T>
  static QREPACK_INLINE Floats load(const Byte* from) {
    return {T::widen(load_element<typename T::Bits>(from, 0))};
  }
  template <class T>
  QREPACK_INLINE Floats rounded() const {
    return {T::widen(T::narrow(v))};
  }
  template <class T>
  QREPACK_INLINE void store(Byte* to) const {
    store_element(to, 0, T::narrow(v));
  }
};

QREPACK_INLINE Floats operator*(Floats a, Floats b) { return {a.v * b.v}; }
QREPACK_INLINE Floats operator-(Floats a, Floats b) { return {a.v - b.v}; }

template <class T, int Count>
QREPACK_INLINE Bytes narrowed(const Floats (&floats)[Count]) {
  Byte bytes[Bytes::kSize];
  for (int i = 0; i < Count; ++i) floats[i].template store<T>(bytes + i * Bytes::kSize / Count);
  return Bytes::load(bytes);
}

template <class T>
class Lookup {
 public:
  QREPACK_INLINE explicit Lookup(const Byte* table) : table_(table) {}

  QREPACK_INLINE void apply(const Byte* codes, Byte* to) const {
    for (int i = 0; i < Bytes::kSize; ++i) store_element(to, i, load_element<typename T::Bits>(table_, codes[i]));
  }

  template <class Code>
  QREPACK_INLINE bool find_float8(const Byte* codes, Bytes (&values)[2]) const {
    constexpr int kBinade = 1 << Code::kMantissaBits;
    bool is_finite = true;
    for (int i = 0; i < Bytes::kSize; ++i) {
      const int magnitude = codes[i] & 0x7F, index = int(lesser(magnitude, magnitude % kBinade + kBinade));
      const int value = load_element<std::uint16_t>(table_, index) + ((magnitude - index) << (7 - Code::kMantissaBits));
      store_element(values[i / 8].v, i % 8, std::uint16_t(value | (codes[i] & 0x80) << 8));
      is_finite &= (codes[i] & Code::kSpecialMask) != (Code::kNanBits & Code::kSpecialMask);
    }
    return is_finite;
  }

 private:
  const Byte* table_;
};

}  // namespace qrepack::cpu::portable
