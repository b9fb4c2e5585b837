// tinygemm_cuda: what torch._weight_int4pack_mm reads on NVIDIA GPUs. See Note [Fragments].
//
// A unit is one row. With 4 inner k tiles, it is k 0-63, and its words start at k = 0, 32, 2, 34, 4, 36, 6, 38.
#pragma once

#include "layouts/fragments.h"

namespace qrepack {

template <int InnerKTiles>
struct TinyGemmCudaSpec {
  static constexpr int kBits = 4;
  static constexpr int kWays = InnerKTiles / 2;
  static constexpr bool kRowsOutermost = true;

  QREPACK_INLINE static constexpr Offset block() { return {8, 16 * InnerKTiles}; }
  QREPACK_INLINE static constexpr Offset unit(int u) { return {u, 0}; }
  QREPACK_INLINE static constexpr Offset step() { return {0, 32}; }
  QREPACK_INLINE static constexpr Offset partner() { return {0, 16}; }
  QREPACK_INLINE static ScaleOrder scale_order(Index n, Index) { return ScaleOrder::pairs(n); }
};

template <int InnerKTiles>
using TinyGemmCuda = Fragmented<TinyGemmCudaSpec<InnerKTiles>>;

}  // namespace qrepack
