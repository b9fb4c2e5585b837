// The arguments of the kernels. api.cpp has checked them, and no job is empty.
#pragma once

#include "floats.h"
#include "format.h"

namespace qrepack {

struct RepackJob {
  const Byte* source;
  Format source_format;
  Byte* target;
  Format target_format;
  Shape shape;
};

struct ScaleArray {
  Byte* data;  // The first scale, or the first shift.
  ScaleOrder order;
};

struct ScaleJob {
  ScaleArray scale, shift;  // Without shift.data, only the scales are converted.
  ScaleArray target_scale, target_shift;
  FloatType type;
  Index n, groups;
};

struct DequantizeJob {
  const Byte* source;
  Format format;
  const Byte *scale, *shift;  // In plain order. 8-bit codes have no shifts.
  FloatType type;
  bool zero_points;
  Byte* target;
  Shape shape;
  Index groups, group_size;
};

// Each row is one group, and everything is in the plain layout.
struct QuantizeJob {
  const Byte* source;
  FloatType type;
  Byte* target;
  CodeType codes;
  int bits;
  Byte *scale, *shift;  // 8-bit codes have no shifts.
  Shape shape;
};

}  // namespace qrepack
