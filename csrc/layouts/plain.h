// plain: quanto's own packing, and the layout of every state dict.
//
// The rows are cut into 8 / bits equal parts, and the parts are stacked inside the bytes. With 4 bits and n = 4:
//
//     byte row 0:  row 0 in the low nibbles, row 2 in the high nibbles
//     byte row 1:  row 1 in the low nibbles, row 3 in the high nibbles
//
// quanto packs a grouped weight as one row per group. Where the parts hold whole output features, that gives the same
// bytes as packing [n, k]. Where they do not, describe the weight by its grouped shape.
#pragma once

#include "layouts/scale_order.h"

namespace qrepack {

struct Plain {
  Shape shape;
  int bits;

  QREPACK_INLINE Index byte_rows() const { return ceil_div(shape.n * bits, 8); }
  QREPACK_INLINE static constexpr Shape multiple() { return {1, 1}; }
  QREPACK_INLINE Index bytes() const { return byte_rows() * shape.k; }

  QREPACK_INLINE static ScaleOrder scale_order(Index, Index groups) {
    return {groups, 1, ShiftForm::kFloat, RowShuffle::kNone};
  }

  QREPACK_INLINE Position locate(Index n, Index k) const {
    return {n % byte_rows() * shape.k + k, int(n / byte_rows()) * bits};
  }
};

}  // namespace qrepack
