// The vector operations that the kernels are written in. Each instruction set under simd/ provides:
//
//   Bytes          kSize bytes, as lanes of 16. Shuffles stay inside a lane.
//     field        `width` bits of each byte, from bit `first` up
//     stream       if kCanStream: an aligned store past the cache, visible to other threads after finish_streams
//     evens_first  the bytes at even places, then those at odd ones
//   zip_low, zip_high<Width>  the first or second halves of two vectors, interleaved by 1, 2, 4 or 8 bytes
//   join_nibbles   of two vectors of values under 16
//   Floats         kSize floats, loaded from and stored as any type of floats.h
//   narrowed<T>    as many Floats as fill one Bytes with values of T
//   Lookup<T>      a table of 16 values of a float type, applied to Bytes::kSize codes at a time
//     find_float8  of bfloat16: see Note [Float8 products]. It fails if a code is not finite.
//
// and, for quantizing:
//
//   Words          Floats::kSize signed 32-bit integers
//     nearest      to floats under 2^22, with ties to even
//   saturated      Bytes::kSize words, each as the nearest int8
//   with_signs     codes under 128, with the top bits of other bytes
//   stacked        low | high << first_bit in each byte, where no bit leaves its byte
//   without_nans   floats with 0 for each NaN
//   extremes_of_vectors<Bits>  the Extremes of the floats in one or more Bytes
//
// and, for the matmul:
//
//   kVectorRegisters, multiply_add, sum_of
//   numbers_of<Code>  two Floats of 8-bit codes, as the numbers that they stand for, divided by factor_of<Code>()
//   GroupValues       two Floats of 2-bit or 4-bit codes, as scale * code - shift
//   Shorts            kSize signed 16-bit integers
//     pairs_of        on x86: the same two in each pair of lanes
//   add_products      of two Shorts, to Words. On x86 each word gets the two products of its own pair of lanes.
//   converted         Words, to the nearest floats
//   store_shorts      Words that fit into 16 bits
//
// AVX-512 has only what quantizing and the matmul use.
#pragma once

// An array of vectors stays in registers only if every loop over it is unrolled.
#if defined(__GNUC__)
#define QREPACK_UNROLLED _Pragma("GCC unroll 32")
#else
#define QREPACK_UNROLLED
#endif

#if defined(QREPACK_ISA_AVX512)
#include "cpu/simd/avx512.h"
#elif defined(QREPACK_ISA_AVX2)
#include "cpu/simd/avx2_sums.h"
#elif defined(QREPACK_ISA_NEON)
#include "cpu/simd/neon_sums.h"
#else
#include "cpu/simd/portable_sums.h"
#endif

#if defined(_MSC_VER) && defined(_M_X64)
#include <xmmintrin.h>
#endif

namespace qrepack::cpu::QREPACK_ISA {

constexpr int kCacheLine = 64;

// Prefetches may pass the end of a buffer, where a pointer may not, so they take plain addresses.
QREPACK_INLINE std::uintptr_t address_of(const Byte* at) { return reinterpret_cast<std::uintptr_t>(at); }

QREPACK_INLINE void prefetch_range(std::uintptr_t begin, Index bytes) {
  for (Index i = 0; i < bytes; i += kCacheLine) {
    [[maybe_unused]] const auto* line = reinterpret_cast<const char*>(begin + i);
#if defined(__GNUC__)
    __builtin_prefetch(line, 0, 2);  // Into L2, which leaves L1 to the tile.
#elif defined(_M_X64)
    _mm_prefetch(line, _MM_HINT_T1);
#endif
  }
}

}  // namespace qrepack::cpu::QREPACK_ISA
