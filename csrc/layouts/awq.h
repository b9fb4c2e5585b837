// awq: what quanto's AWQ kernels read (packing V2). See Note [Fragments].
//
// A block's units are row 0 at k 0-31, row 0 at k 32-63, row 1 at k 0-31, and so on up to row 3.
#pragma once

#include "layouts/fragments.h"

namespace qrepack {

struct AwqSpec {
  static constexpr int kBits = 4;
  static constexpr int kWays = 1;
  static constexpr bool kRowsOutermost = true;

  QREPACK_INLINE static constexpr Offset block() { return {4, 64}; }
  QREPACK_INLINE static constexpr Offset unit(int u) { return {u / 2, u % 2 * 32}; }
  QREPACK_INLINE static constexpr Offset step() { return {0, 0}; }
  QREPACK_INLINE static constexpr Offset partner() { return {0, 16}; }
  QREPACK_INLINE static ScaleOrder scale_order(Index n, Index) {
    return {1, n, ShiftForm::kNegated, RowShuffle::kNone};
  }
};

using Awq = Fragmented<AwqSpec>;

}  // namespace qrepack
