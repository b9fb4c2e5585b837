// marlin and marlin8: what the Marlin kernels of quanto and vLLM read. See Note [Fragments].
//
// A block's unit 0 holds rows 0, 8, ..., 56. With 8 bits each is a fragment. With 4 bits the fragments are rows 0 and
// 8, 16 and 24, 32 and 40, 48 and 56.
#pragma once

#include "layouts/fragments.h"

namespace qrepack {

template <int Bits>
struct MarlinSpec {
  static constexpr int kBits = Bits;
  static constexpr int kWays = Bits;
  static constexpr bool kRowsOutermost = false;

  QREPACK_INLINE static constexpr Offset block() { return {64, 16}; }
  QREPACK_INLINE static constexpr Offset unit(int u) { return {u, 0}; }
  QREPACK_INLINE static constexpr Offset step() { return {64 / kWays, 0}; }
  QREPACK_INLINE static constexpr Offset partner() { return {8, 0}; }

  QREPACK_INLINE static ScaleOrder scale_order(Index n, Index groups) {
    return {1, n, ShiftForm::kNegated, groups == 1 ? RowShuffle::kMarlinOneGroup : RowShuffle::kMarlinGroups};
  }
};

using Marlin = Fragmented<MarlinSpec<4>>;
using Marlin8 = Fragmented<MarlinSpec<8>>;

}  // namespace qrepack
