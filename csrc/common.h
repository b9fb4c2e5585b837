#pragma once

#include <cstdint>

// A fused multiply-add rounds once where quanto rounds twice. Before Visual Studio 2022, /fp:precise allows it.
#if defined(_MSC_VER) && !defined(__clang__) && !defined(__CUDACC__)
#pragma fp_contract(off)
#endif

// Note [Inlining across instruction sets]
// The kernels are compiled once per instruction set, each time into a namespace of their own. A function outside
// that namespace would be emitted by every compilation under one name, and the linker could keep the AVX2 copy for
// all of them. So whatever the kernels share is always inlined, and they use no standard algorithm or container.
#if defined(__CUDACC__)
#define QREPACK_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER)
#define QREPACK_INLINE __forceinline
#else
#define QREPACK_INLINE inline __attribute__((always_inline))
#endif

namespace qrepack {

using Index = std::int64_t;
using Byte = std::uint8_t;
using Short = std::int16_t;

// n output features by k input features.
struct Shape {
  Index n;
  Index k;
};

// Where a layout keeps one code.
struct Position {
  Index byte;
  int bit;
};

QREPACK_INLINE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
QREPACK_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
QREPACK_INLINE constexpr Index round_up(Index a, Index step) { return ceil_div(a, step) * step; }

}  // namespace qrepack
