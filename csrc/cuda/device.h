// Note [Phases]
// Each CUDA kernel is a struct with two phases, `load` and `store`, and one barrier between them. They are host and
// device functions, so tests/native runs the same source on the CPU. A kernel provides:
//
//   Job, Shared                               its argument, and a block's shared memory
//   blocks(job)                               the size of the grid
//   load(job, block, thread, shared)          global memory to shared
//   store(job, block, thread, shared)         shared memory to global
//
// The phases meet only in shared memory, so composing a reader with a writer at compile time would gain nothing. One
// kernel picks both with a switch that is uniform over the grid, and the build does not grow with the number of pairs.
#pragma once

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include <type_traits>

#include "floats.h"

#if defined(__CUDA_ARCH__)
#define QREPACK_UNROLL _Pragma("unroll")
#else
#define QREPACK_UNROLL
#endif

namespace qrepack::cuda {

using Word = std::uint32_t;

constexpr int kThreads = 256;
constexpr int kVectorBytes = 16;
constexpr Word kLowNibbles = 0x0F0F0F0F;

struct alignas(kVectorBytes) Vector {
  Word words[4];
};

// One access of the whole of T, which must be aligned.
template <class T>
QREPACK_INLINE T load(const Byte* from) {
  return *reinterpret_cast<const T*>(from);
}

template <class T>
QREPACK_INLINE void store(Byte* to, T value) {
  *reinterpret_cast<T*>(to) = value;
}

// Each hex digit of the selector picks one of the 8 bytes of a and b.
QREPACK_INLINE Word pick_bytes(Word a, Word b, Word selector) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(a, b, selector);
#else
  const std::uint64_t both = std::uint64_t{b} << 32 | a;
  Word result = 0;
  for (int i = 0; i < 4; ++i) result |= Word(Byte(both >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return result;
#endif
}

QREPACK_INLINE Byte byte_of(const Vector& vector, int i) { return Byte(vector.words[i / 4] >> i % 4 * 8); }

// As T::widen and T::narrow, in one instruction on the device.
template <class T>
QREPACK_INLINE float widen(typename T::Bits bits) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<T, Float16>) return __half2float(__ushort_as_half(bits));
#endif
  return T::widen(bits);
}

template <class T>
QREPACK_INLINE typename T::Bits narrow(float value) {
#if defined(__CUDA_ARCH__)
  if constexpr (std::is_same_v<T, Float16>) return __half_as_ushort(__float2half_rn(value));
  if constexpr (std::is_same_v<T, BFloat16>) return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#endif
  return T::narrow(value);
}

template <class T>
QREPACK_INLINE float rounded(float value) {
  return widen<T>(narrow<T>(value));
}

}  // namespace qrepack::cuda
