// How a layout stores the scale and the shift of each group.
#pragma once

#include "common.h"

namespace qrepack {

enum class ShiftForm {
  kFloat,      // The weight is scale * code - shift.
  kZeroPoint,  // A uint8 code: shift = scale * zero_point.
  kMid,        // The value of code 8: mid = 8 * scale - shift. Stored right after its scale, in the same tensor.
};

constexpr float kMidCode = 8;

struct ScaleOrder {
  Index row_stride;
  Index group_stride;
  ShiftForm form;

  QREPACK_INLINE bool interleaved() const { return form == ShiftForm::kMid; }
  QREPACK_INLINE Index index(Index n, Index group) const { return n * row_stride + group * group_stride; }
};

}  // namespace qrepack
