// Divides the values of a group by its scale. A GPU has no instruction for that, and its exact routine takes longer
// than the memory does. For 16-bit floats, tests/native/division_test.cpp proves these shortcuts on every pair.
#pragma once

#include <math.h>

#include "cuda/device.h"

namespace qrepack::cuda {

// The quotient rounds to the same T as the exact one, unless both are far too small for any code.
template <class T>
QREPACK_INLINE float quick_quotient(float value, float scale, float reciprocal) {
  const float estimate = value * reciprocal;
  // A quotient of two 8-bit significands is so far from any tie between two bfloat16s that the estimate suffices.
  if constexpr (std::is_same_v<T, BFloat16>) return estimate;
  // The excess is exact, and taking it away keeps the sign of a zero.
  if constexpr (std::is_same_v<T, Float16>) return fmaf(fmaf(estimate, scale, -value), -reciprocal, estimate);
  return value / scale;
}

}  // namespace qrepack::cuda
