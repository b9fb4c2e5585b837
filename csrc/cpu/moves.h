// What the kernels that move bytes share: ways to write an output, and transposes.
#pragma once

#include "cpu/simd.h"

namespace qrepack::cpu::QREPACK_ISA {

constexpr int kLaneBytes = 16;

// The two ways to write an output. An ordinary store first reads its cache line, so it moves half as many bytes again
// as a copy. A stream does not, but it must fill each line before it goes far.
struct Cached {
  static QREPACK_INLINE void put(Bytes vector, Byte* to) { vector.store(to); }
  static QREPACK_INLINE void put_lanes(Bytes vector, Byte* to, Index lane_stride) {
    vector.store_lanes(to, lane_stride);
  }
  static constexpr bool kPrefetches = true;
  static QREPACK_INLINE void finish() {}
};

template <class Vector>
struct Streamed {
  static QREPACK_INLINE void put(Vector vector, Byte* to) { vector.stream(to); }
  static QREPACK_INLINE void put_lanes(Vector vector, Byte* to, Index lane_stride) {
    vector.stream_lanes(to, lane_stride);
  }
  static constexpr bool kPrefetches = false;
  static QREPACK_INLINE void finish() { Vector::finish_streams(); }
};

using PastTheCache = std::conditional_t<Bytes::kCanStream, Streamed<Bytes>, Cached>;

QREPACK_INLINE constexpr int log2_of(int power_of_two) {
  int exponent = 0;
  while (power_of_two >>= 1) ++exponent;
  return exponent;
}

// Interleaves the first half of the vectors with the second, `Rounds` times over. Of the m elements in each lane of all
// the vectors, one round takes element p to 2 * p mod (m - 1). So log2(r) rounds transpose a matrix of r rows.
template <int Rounds, int Width, int Count>
QREPACK_INLINE void riffle(Bytes (&vectors)[Count]) {
  if constexpr (Rounds > 0) {
    Bytes mixed[Count];
    for (int i = 0; i < Count / 2; ++i) {
      mixed[2 * i] = zip_low<Width>(vectors[i], vectors[i + Count / 2]);
      mixed[2 * i + 1] = zip_high<Width>(vectors[i], vectors[i + Count / 2]);
    }
    riffle<Rounds - 1, Width>(mixed);
    for (int i = 0; i < Count; ++i) vectors[i] = mixed[i];
  }
}

}  // namespace qrepack::cpu::QREPACK_ISA
