// The arguments of the kernels. api.cpp has checked them, and no job is empty.
#pragma once

#include "floats.h"
#include "packing.h"

namespace qrepack {

struct Rows {
  Index first, count;
};

struct RepackJob {
  const Byte* source;
  Packing source_packing;
  Byte* target;
  Packing target_packing;
  Shape shape;
  // If this has rows, `source` holds only those rows of bytes of a plain 4-bit weight. Only the CPU's kernels take it.
  Rows band = {};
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
  Packing packing;
  const Byte *scale, *shift;  // In plain order. 8-bit codes have no shifts.
  FloatType type;
  bool zero_points;
  Byte* target;
  Shape shape;
  Index groups, group_size;
  // The CUDA kernel always writes all rows, in the type of the scales.
  Rows panel;
  bool widens;  // Whether the target is float32, whatever the scales are.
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

// target = input @ weight.T + bias. The input, the scales, any float shifts, the bias and the target have one type.
struct MatmulJob {
  const Byte* input;  // Row-major, [rows, shape.k].
  Index rows;
  const Byte* codes;
  Packing packing;
  const Byte *scale, *shift;  // 8-bit codes have no shifts.
  FloatType type;
  bool zero_points;
  const Byte* bias;  // May be null.
  Byte* target;      // Row-major, [rows, shape.n].
  Shape shape;
  Index groups, group_size;

  // quanto packs one row for each group, so with an odd number of features a byte's codes come from different columns.
  QREPACK_INLINE Index plain_bytes() const { return Plain{{shape.n * groups, group_size}, packing.bits}.bytes(); }

  // The kernels take the features in turns: one from each part of the weight that the bytes stack, and then the next
  // from each. So features that share their bytes are multiplied together. A turn without a feature gives shape.n.
  QREPACK_INLINE Index turns() const { return features_per_part() << log2_of_parts(); }
  QREPACK_INLINE Index feature_at(Index turn) const {
    const Index part = turn & ((1 << log2_of_parts()) - 1), in_part = turn >> log2_of_parts();
    return in_part < features_per_part() ? lesser(part * features_per_part() + in_part, shape.n) : shape.n;
  }

  QREPACK_INLINE int parts() const { return 1 << log2_of_parts(); }
  QREPACK_INLINE int log2_of_parts() const { return packing.bits == 8 ? 0 : packing.bits == 4 ? 1 : 2; }
  QREPACK_INLINE Index features_per_part() const { return (shape.n + (1 << log2_of_parts()) - 1) >> log2_of_parts(); }
};

}  // namespace qrepack
