// tinygemm_cpu: what torch._weight_int4pack_mm_for_cpu reads.
//
// The rows are cut into blocks, and each block is stored one k after the other. With blocks of 32 rows, the 16 bytes
// of one k hold these rows (low nibble | high nibble):
//
//     halves paired:  0|16  1|17  2|18  ...  15|31
//     otherwise:      0|1   2|3   4|5   ...  30|31
//
// A short last block is narrower, and never pairs halves.
//
// Scales and shifts share one [groups, n, 2] tensor of (scale, mid).
#pragma once

#include "layouts/scale_order.h"

namespace qrepack {

struct TinyGemmCpu {
  Shape shape;
  int block_rows;
  bool pairs_halves;

  struct Block {
    Index first_row;
    Index rows;
    Index first_byte;
    bool pairs_halves;

    // The rows, counted from first_row, in the two nibbles of the c-th byte of each k.
    QREPACK_INLINE constexpr Index low_row(Index c) const { return pairs_halves ? c : 2 * c; }
    QREPACK_INLINE Index high_row(Index c) const { return pairs_halves ? c + rows / 2 : 2 * c + 1; }
    QREPACK_INLINE Index byte(Index k, Index c) const { return first_byte + k * (rows / 2) + c; }
  };

  QREPACK_INLINE static constexpr Shape multiple() { return {16, 2}; }
  QREPACK_INLINE Index bytes() const { return shape.n * shape.k / 2; }

  QREPACK_INLINE static ScaleOrder scale_order(Index n, Index) { return ScaleOrder::pairs(n); }

  QREPACK_INLINE Block block_at(Index first_row) const {
    return block_at(first_row, lesser(block_rows, shape.n - first_row));
  }

  QREPACK_INLINE Block block_at(Index first_row, Index rows) const {
    return {first_row, rows, first_row * (shape.k >> 1), pairs_halves && rows == block_rows};
  }
};

}  // namespace qrepack
