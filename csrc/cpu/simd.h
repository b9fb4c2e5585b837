// The vector operations that the kernels are written in. Each header under simd/ provides:
//
//   Bytes      kSize bytes, as lanes of 16. Shuffles stay inside a lane.
//   Floats     kSize floats, loaded from and stored as any type of floats.h.
//   Lookup<T>  A table of 16 values of a float type, applied to Bytes::kSize codes at a time.
//   prefetch
#pragma once

#if defined(QREPACK_ISA_AVX2)
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/portable.h"
#endif

namespace qrepack::cpu::QREPACK_ISA {

constexpr int kLaneBytes = 16;
constexpr int kCacheLine = 64;

// Prefetches may pass the end of a buffer, where a pointer may not, so they take plain addresses.
QREPACK_INLINE std::uintptr_t address_of(const Byte* at) { return reinterpret_cast<std::uintptr_t>(at); }

QREPACK_INLINE void prefetch_range(std::uintptr_t begin, Index bytes) {
  for (Index i = 0; i < bytes; i += kCacheLine) prefetch(begin + i);
}

// Interleaves the first half of the vectors with the second, `Rounds` times over. In each lane, one round takes byte
// p of the 16 * Count to 2 * p mod (16 * Count - 1). So log2(r) rounds transpose a matrix of r rows.
template <int Rounds, int Count>
QREPACK_INLINE void riffle(Bytes (&vectors)[Count]) {
  if constexpr (Rounds > 0) {
    Bytes mixed[Count];
    for (int i = 0; i < Count / 2; ++i) {
      mixed[2 * i] = zip_low(vectors[i], vectors[i + Count / 2]);
      mixed[2 * i + 1] = zip_high(vectors[i], vectors[i + Count / 2]);
    }
    riffle<Rounds - 1>(mixed);
    for (int i = 0; i < Count; ++i) vectors[i] = mixed[i];
  }
}

}  // namespace qrepack::cpu::QREPACK_ISA
