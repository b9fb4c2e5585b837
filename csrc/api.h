// The native entry points. Each checks every size, and throws std::invalid_argument before it touches any memory.
#pragma once

#include <optional>

#include "kernels.h"

namespace qrepack {

struct Buffer {
  Byte* data;
  Index bytes;
};

// Packed codes, or their scales or shifts, as a layout stores them.
struct Stored {
  Buffer buffer;
  Packing packing;
};

struct Scales {
  Stored scale;
  // May be in another layout than the scales. For interleaved layouts it is the scales' own buffer.
  std::optional<Stored> shift;
  FloatType type;
  bool zero_points;  // The shifts are plain uint8 codes.
};

void repack(Stored source, Stored target, Shape shape, const Launch& launch);

// `target_shift` is empty if the target interleaves scales and shifts, or if the source gives no shifts.
void convert_scales(const Scales& source, Stored target_scale, Buffer target_shift, Index n, Index groups,
                    const Launch& launch);

// Codes and their plain scales to a row-major [n, k] matrix of the scales' type.
void dequantize(Stored source, const Scales& scales, Buffer target, Shape shape, Index groups, const Launch& launch);

// The same for some rows, on the CPU. With `widens` the target is float32, and 8-bit codes are not rounded on the way.
void dequantize_panel(Stored source, const Scales& scales, Buffer target, Shape shape, Index groups, Rows panel,
                      bool widens, const Launch& launch);

// A row-major matrix with one group in each row to plain codes, and to scales and shifts of its own type. 8-bit codes
// have no shifts. See Note [Quantizing].
void quantize(Buffer source, FloatType type, Stored target, Buffer scale, Buffer shift, Shape shape,
              const Launch& launch);

// target = input @ weight.T + bias, for a row-major [rows, k] input and an optional bias, both of the scales' type.
// The codes are plain and packed as quanto packs them, with one row for each group. On the CPU they may also be
// tinygemm_cpu, with its pairs as the scales and no shifts.
void matmul(Buffer input, Index rows, Stored codes, const Scales& scales, Buffer bias, Buffer target, Shape shape,
            Index groups, const Launch& launch);

// A matmul that keeps what is the same in every call, since converting arguments takes longer than a small product.
// Its buffers give only their sizes. Each call gives the addresses, because a tensor's memory can move.
struct PreparedMatmul {
  void run(Byte* input, Index rows, Byte* codes_at, Byte* scale_at, Byte* shift_at, Byte* bias, Byte* target,
           const Launch& launch) const;

  Stored codes;
  Scales scales;
  Shape shape;
  Index groups;
};

}  // namespace qrepack
