// How a layout stores the scale and the shift of each group.
#pragma once

#include "common.h"

namespace qrepack {

enum class ShiftForm {
  kFloat,      // The weight is scale * code - shift.
  kZeroPoint,  // A uint8 code: shift = scale * zero_point.
  kNegated,    // -shift.
  kMid,        // The value of code 8: mid = 8 * scale - shift. Stored right after its scale, in the same tensor.
};

constexpr float kMidCode = 8;
constexpr std::uint16_t kSignBit = 0x8000;

// A permutation inside each 64 rows.
enum class RowShuffle { kNone, kMarlinGroups, kMarlinOneGroup };

QREPACK_INLINE constexpr int shuffled(RowShuffle shuffle, int row) {
  if (shuffle == RowShuffle::kMarlinGroups) return row % 8 * 8 + row / 8;
  if (shuffle == RowShuffle::kMarlinOneGroup) return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
  return row;
}

struct ScaleOrder {
  static constexpr int kShuffledRows = 64;

  Index row_stride;
  Index group_stride;
  ShiftForm form;
  RowShuffle shuffle;

  // tinygemm's [groups, n, 2].
  QREPACK_INLINE static ScaleOrder pairs(Index n) { return {2, 2 * n, ShiftForm::kMid, RowShuffle::kNone}; }

  QREPACK_INLINE bool interleaved() const { return form == ShiftForm::kMid; }
  QREPACK_INLINE bool row_major() const { return row_stride > group_stride; }
  // `n` is the row's place after the shuffle.
  QREPACK_INLINE Index index(Index n, Index group) const { return n * row_stride + group * group_stride; }
};

}  // namespace qrepack
