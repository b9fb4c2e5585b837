// A run of 8-bit codes, times their one scale, to floats.
#pragma once

#include "cpu/moves.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class T, class Code, class Output>
class ByteProducts {
 public:
  // The codes that lie `ahead` bytes on are prefetched, unless that is 0.
  static void write(float scale, const Byte* codes, Index count, Index ahead, Byte* to) {
    const Floats scales = Floats::all(scale);
    Index done = 0;
    if constexpr (std::is_same_v<T, BFloat16> && !std::is_same_v<Code, Int8>) {
      if (scale >= 0x1p-100f && scale <= 0x1p100f) done = look_up(scales, codes, count, ahead, to);
    }
    for (; done + Bytes::kSize <= count; done += Bytes::kSize) {
      prefetch(codes + done, ahead, to + done * kBytes);
      multiply<Output>(scales, codes + done, to + done * kBytes);
    }
    const size_t rest = size_t(count) % Bytes::kSize;
    if (rest == 0) return;
    Byte last_codes[Bytes::kSize] = {}, last_values[Bytes::kSize * kBytes];
    std::memcpy(last_codes, codes + done, rest);
    multiply<Cached>(scales, last_codes, last_values);
    std::memcpy(to + done * kBytes, last_values, rest * kBytes);
  }

 private:
  static constexpr Index kBytes = sizeof(typename T::Bits);

  static QREPACK_INLINE void prefetch(const Byte* codes, Index ahead, const Byte* to) {
    if (ahead == 0) return;
    prefetch_range(address_of(codes) + ahead, Bytes::kSize);
    if (Output::kPrefetches) prefetch_range(address_of(to) + ahead * kBytes, Bytes::kSize * kBytes);
  }

  // Takes Bytes::kSize codes.
  template <class AnyOutput>
  static QREPACK_INLINE void multiply(Floats scale, const Byte* codes, Byte* to) {
    constexpr int kVectors = Bytes::kSize / kBytes / Floats::kSize;
    for (int part = 0; part < kBytes; ++part) {
      Floats products[kVectors];
      for (int i = 0; i < kVectors; ++i) {
        const Byte* const from = codes + (part * kVectors + i) * Floats::kSize;
        if constexpr (std::is_same_v<Code, Int8>) {
          products[i] = scale * Floats::from_int8(from);
        } else {
          products[i] = scale * Floats::from_float8<Code>(from);
        }
      }
      AnyOutput::put(narrowed<T>(products), to + part * Bytes::kSize);
    }
  }

  // Note [Float8 products]
  // Every finite float8 is one of the first 16 codes times a power of two, with a sign. While no product overflows or
  // is subnormal, that power leaves the rounding alone. So 16 products are computed, and the others add to their
  // exponent.
  static QREPACK_INLINE Index look_up(Floats scale, const Byte* codes, Index count, Index ahead, Byte* to) {
    static constexpr Byte kFirstCodes[Bytes::kSize] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Byte table[Bytes::kSize * kBytes];
    multiply<Cached>(scale, kFirstCodes, table);
    const Lookup<T> lookup(table);
    Index done = 0;
    for (; done + Bytes::kSize <= count; done += Bytes::kSize) {
      prefetch(codes + done, ahead, to + done * kBytes);
      Bytes values[kBytes];
      if (!lookup.template find_float8<Code>(codes + done, values)) break;
      for (int part = 0; part < kBytes; ++part) Output::put(values[part], to + done * kBytes + part * Bytes::kSize);
    }
    return done;
  }
};

using ByteProductsKernel = void (*)(float scale, const Byte* codes, Index count, Index ahead, Byte* to);

// Null for codes of under 8 bits.
template <class T>
ByteProductsKernel byte_products_for(CodeType type, bool streams) {
  ByteProductsKernel kernel = nullptr;
  visit_code_type(type, [&](auto code) {
    using Code = decltype(code);
    if constexpr (!std::is_same_v<Code, Unsigned>) {
      kernel = streams ? ByteProducts<T, Code, PastTheCache>::write : ByteProducts<T, Code, Cached>::write;
    }
  });
  return kernel;
}

}  // namespace qrepack::cpu::QREPACK_ISA
