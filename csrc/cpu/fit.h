// Fits each group's scale and shift by weighted least squares. See Note [Fitting a grid] in qrepack/_weight/grids.py.
#pragma once

#include "api.h"

namespace qrepack::cpu {

enum class Offsets { kShifts, kZeroPoints, kMiddle };  // The last is one zero-point for all groups.

constexpr Index kMaxFittedGroup = 512;

struct FitSearch {
  Buffer shares;  // A float32 for each column. Those of a group add up to 1.
  Buffer starts;  // In float32, the shares of a group's range from which the search starts.
  int steps;      // From each start.
  int bits;
  Offsets offsets;
};

// `source` is a row-major matrix. `target` gets three float32 matrices with a column for each group: the scales, the
// shifts of the values without their means, and the means. Like those of api.h, this checks every size first.
void fit(Buffer source, FloatType type, Shape shape, Index groups, const FitSearch& search, Buffer target,
         const Launch& launch);

struct FitJob {
  const Byte* source;
  FloatType type;
  Shape shape;
  Index group_size;
  const float *shares, *starts;
  Index start_count;
  int steps;
  int top;  // The largest code.
  Offsets offsets;
  float* target;
};

// clang-format off
namespace portable { void fit_grids(const FitJob& job, int threads); }
namespace avx2 { void fit_grids(const FitJob& job, int threads); }
namespace avx512 { void fit_grids(const FitJob& job, int threads); }
namespace neon { void fit_grids(const FitJob& job, int threads); }
// clang-format on

}  // namespace qrepack::cpu
