// Note [Phases]
// Each CUDA kernel is a struct with two phases, `load` and `store`, and one barrier between them. They are host and
// device functions, so tests/native runs the same source on the CPU. A kernel provides:
//
//   Job, Shared                               its argument, and a block's shared memory
//   kBlocksPerMultiprocessor                  as many as fit without spilling registers, to keep the memory busy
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

// The kernels that just fit four blocks elsewhere need more registers when they are compiled for sm_120.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
constexpr int kTightBlocks = 3;
#else
constexpr int kTightBlocks = 4;
#endif

struct alignas(kVectorBytes) Vector {
  Word words[4];
};

// Consecutive elements that are loaded or stored together.
template <class Element, int Count>
struct alignas(lesser(sizeof(Element) * Count, kVectorBytes)) Run {
  Element elements[Count];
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

// Each compares two words as unsigned elements of 16 or 32 bits.
template <class Element>
QREPACK_INLINE Word lesser_elements(Word a, Word b) {
  if constexpr (sizeof(Element) == sizeof(Word)) return a < b ? a : b;
#if defined(__CUDA_ARCH__)
  return __vminu2(a, b);
#else
  return Word(lesser(a >> 16, b >> 16) << 16 | lesser(a & 0xFFFF, b & 0xFFFF));
#endif
}

template <class Element>
QREPACK_INLINE Word greater_elements(Word a, Word b) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(Element) < sizeof(Word)) return __vmaxu2(a, b);
#endif
  return ~lesser_elements<Element>(~a, ~b);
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

// Note [Conversions on a GPU]
// A GPU converts one integer to a float, or one float to 16 bits, at an eighth of the rate at which it adds, and that
// is slower than its memory. So floats are narrowed in pairs, which is fast, and bytes become floats by a shuffle.

// The index must be a constant once loops are unrolled, so that the words stay in registers.
template <class T, int Count>
QREPACK_INLINE float value_in(const Run<Word, Count>& run, int index) {
  if constexpr (std::is_same_v<T, Float32>) {
    return bit_cast<float>(run.elements[index]);
  } else {
    const Word pair = run.elements[index / 2];
    if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<float>(index % 2 ? pair & 0xFFFF0000 : pair << 16);
    return widen<T>(typename T::Bits(index % 2 ? pair >> 16 : pair));
  }
}

template <class T, int Count>
QREPACK_INLINE auto narrowed(const float (&values)[Count]) {
  Run<Word, Count * sizeof(typename T::Bits) / sizeof(Word)> run;
  QREPACK_UNROLL
  for (int i = 0; i < int(sizeof run / sizeof(Word)); ++i) {
    if constexpr (std::is_same_v<T, Float32>) {
      run.elements[i] = bit_cast<Word>(values[i]);
    } else {
      const float low = values[2 * i], high = values[2 * i + 1];
#if defined(__CUDA_ARCH__)
      if constexpr (std::is_same_v<T, Float16>) run.elements[i] = bit_cast<Word>(__floats2half2_rn(low, high));
      if constexpr (std::is_same_v<T, BFloat16>) run.elements[i] = bit_cast<Word>(__floats2bfloat162_rn(low, high));
#else
      run.elements[i] = T::narrow(low) | Word{T::narrow(high)} << 16;
#endif
    }
  }
  return run;
}

template <class T, int Count>
QREPACK_INLINE void round_all(float (&values)[Count]) {
  if constexpr (Count == 1) {
    values[0] = rounded<T>(values[0]);
  } else {
    const auto run = narrowed<T>(values);
    QREPACK_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = value_in<T>(run, i);
  }
}

}  // namespace qrepack::cuda
