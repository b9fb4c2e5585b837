#include "api.h"

#include <initializer_list>
#include <stdexcept>
#include <string>

namespace qrepack {
namespace {

// Far above any real weight, and small enough that no count of bits or bytes overflows.
constexpr Index kMaxElements = Index{1} << 48;
// The CUDA matmul counts columns in 32 bits.
constexpr Index kMaxMatmulColumns = Index{1} << 30;

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

void require(bool holds, const char* rule, Index found) {
  if (!holds) throw std::invalid_argument(std::string(rule) + ", got " + std::to_string(found));
}

void check_shape(Shape shape) {
  require(shape.n >= 0 && shape.n <= kMaxElements, "the number of rows must be between 0 and 2^48", shape.n);
  require(shape.k >= 0 && shape.k <= kMaxElements / (shape.n > 0 ? shape.n : 1),
          "the number of columns must give between 0 and 2^48 elements", shape.k);
}

void check_buffer(const char* name, Buffer buffer, Index bytes) {
  if (buffer.bytes != bytes) {
    throw std::invalid_argument(std::string(name) + " must hold " + std::to_string(bytes) + " bytes, got " +
                                std::to_string(buffer.bytes));
  }
  if (bytes > 0 && buffer.data == nullptr) throw std::invalid_argument(std::string(name) + " has no memory");
}

void check_apart(Buffer written, std::initializer_list<Buffer> others) {
  const auto begin = [](Buffer buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data); };
  for (const Buffer other : others) {
    if (begin(written) < begin(other) + other.bytes && begin(other) < begin(written) + written.bytes) {
      throw std::invalid_argument("an output must not overlap another buffer");
    }
  }
}

void check_format(const Format& format) {
  const int bits = format.bits, rows = format.block_rows, tiles = format.inner_k_tiles;
  if (format.layout == Layout::kPlain) {
    require(bits == 2 || bits == 4 || bits == 8, "plain codes must have 2, 4 or 8 bits", bits);
  } else {
    require(bits == (format.layout == Layout::kMarlin8 ? 8 : 4), "marlin8 holds 8 bits and the other layouts 4", bits);
  }
  require((bits < 8) == (format.type == CodeType::kUnsigned),
          "codes are unsigned if they have under 8 bits, and only then", bits);
  if (format.layout == Layout::kTinyGemmCpu) {
    require(rows == 16 || rows == 32 || rows == 64, "tinygemm_cpu blocks must have 16, 32 or 64 rows", rows);
  }
  if (format.layout == Layout::kTinyGemmCuda) {
    require(tiles == 2 || tiles == 4 || tiles == 8, "tinygemm_cuda must have 2, 4 or 8 inner k tiles", tiles);
  }
}

void check_multiple(Index count, Index multiple, const char* noun) {
  if (count % multiple == 0) return;
  throw std::invalid_argument("the layout needs a multiple of " + std::to_string(multiple) + " " + noun + ", got " +
                              std::to_string(count));
}

void check_codes(const char* name, Stored codes, Shape shape) {
  check_format(codes.format);
  visit_layout(codes.format, shape, [&](auto layout) {
    check_multiple(shape.n, layout.multiple().n, "rows");
    check_multiple(shape.k, layout.multiple().k, "columns");
    check_buffer(name, codes.buffer, layout.bytes());
  });
}

ScaleArray checked_scales(const char* name, Stored stored, Index element_bytes, Shape counts) {
  const ScaleOrder order =
      visit_layout(stored.format, counts, [&](auto layout) { return layout.scale_order(counts.n, counts.k); });
  if (order.shuffle != RowShuffle::kNone) check_multiple(counts.n, ScaleOrder::kShuffledRows, "rows");
  check_buffer(name, stored.buffer, counts.n * counts.k * element_bytes << order.interleaved());
  return {stored.buffer.data, order};
}

ScaleArray checked_shifts(const Scales& scales, Shape counts) {
  if (!scales.shift) return {};
  ScaleArray shifts = checked_scales("shift", *scales.shift, scales.zero_points ? 1 : size_of(scales.type), counts);
  if (scales.zero_points) {
    require(scales.shift->format.layout == Layout::kPlain, "zero-points must be in the plain layout");
    shifts.order.form = ShiftForm::kZeroPoint;
  }
  if (shifts.order.interleaved() && scales.shift->buffer.bytes > 0) shifts.data += size_of(scales.type);
  return shifts;
}

void check_launch(const Launch& launch, std::initializer_list<Buffer> buffers) {
  require(launch.threads >= 1, "at least one thread is needed", launch.threads);
  for (const Buffer buffer : buffers) {
    const auto excess = Index(reinterpret_cast<std::uintptr_t>(buffer.data) % launch.kernels->alignment);
    require(excess == 0, "buffers on a GPU must start 0 bytes past a multiple of 16", excess);
  }
}

Buffer shift_buffer(const Scales& scales) { return scales.shift ? scales.shift->buffer : Buffer{}; }

void check_grouped_scales(const Scales& scales, const Format& codes, Shape shape, Index groups) {
  const Shape counts{shape.n, groups};
  check_shape(shape);
  check_shape(counts);
  require(groups > 0 && shape.k % groups == 0, "the number of groups must divide the number of columns", groups);
  require(scales.shift.has_value() == (codes.bits < 8), "codes have shifts if they have under 8 bits, and only then");
  require(
      scales.scale.format.layout == Layout::kPlain && (!scales.shift || scales.shift->format.layout == Layout::kPlain),
      "the scales and shifts must be in the plain layout");
  checked_scales("scale", scales.scale, size_of(scales.type), counts);
  checked_shifts(scales, counts);
}

}  // namespace

void repack(Stored source, Stored target, Shape shape, const Launch& launch) {
  check_shape(shape);
  const Format &from = source.format, &to = target.format;
  require(from.bits == to.bits && from.type == to.type, "both formats must hold the same kind of codes");
  require(from.layout != Layout::kPlain || to.layout != Layout::kPlain, "plain to plain is a copy, not a repack");
  check_codes("source", source, shape);
  check_codes("target", target, shape);
  check_apart(target.buffer, {source.buffer});
  check_launch(launch, {source.buffer, target.buffer});
  if (target.buffer.bytes > 0)
    launch.kernels->repack({source.buffer.data, from, target.buffer.data, to, shape}, launch);
}

void convert_scales(const Scales& source, Stored target_scale, Buffer target_shift, Index n, Index groups,
                    const Launch& launch) {
  const Shape counts{n, groups};
  check_shape(counts);
  require(size_of(source.type) == 2, "only 2-byte scales can change layout", size_of(source.type));
  const ScaleArray scale = checked_scales("scale", source.scale, 2, counts);
  const ScaleArray shift = checked_shifts(source, counts);
  const ScaleArray target = checked_scales("target scale", target_scale, 2, counts);
  require(source.shift || !target.order.interleaved(), "interleaved scales need shifts");
  check_buffer("target shift", target_shift, source.shift && !target.order.interleaved() ? n * groups * 2 : 0);
  const Buffer source_shift = shift_buffer(source);
  check_apart(target_scale.buffer, {source.scale.buffer, source_shift, target_shift});
  check_apart(target_shift, {source.scale.buffer, source_shift});
  check_launch(launch, {source.scale.buffer, source_shift, target_scale.buffer, target_shift});
  if (n * groups == 0) return;
  launch.kernels->convert_scales({scale, shift, target, {target_shift.data, target.order}, source.type, n, groups},
                                 launch);
}

void dequantize(Stored source, const Scales& scales, Buffer target, Shape shape, Index groups, const Launch& launch) {
  check_grouped_scales(scales, source.format, shape, groups);
  check_codes("source", source, shape);
  check_buffer("target", target, shape.n * shape.k * size_of(scales.type));
  check_apart(target, {source.buffer, scales.scale.buffer, shift_buffer(scales)});
  check_launch(launch, {source.buffer, scales.scale.buffer, shift_buffer(scales), target});
  if (target.bytes == 0) return;
  const bool zero_points = scales.shift && scales.zero_points;
  launch.kernels->dequantize({source.buffer.data, source.format, scales.scale.buffer.data, shift_buffer(scales).data,
                              scales.type, zero_points, target.data, shape, groups, shape.k / groups},
                             launch);
}

void quantize(Buffer source, FloatType type, Stored target, Buffer scale, Buffer shift, Shape shape,
              const Launch& launch) {
  check_shape(shape);
  require(shape.k > 0, "a group must have a value");
  require(target.format.layout == Layout::kPlain, "quantizing writes the plain layout");
  check_buffer("source", source, shape.n * shape.k * size_of(type));
  check_codes("target", target, shape);
  check_buffer("scale", scale, shape.n * size_of(type));
  check_buffer("shift", shift, target.format.bits < 8 ? scale.bytes : 0);
  check_apart(target.buffer, {source, scale, shift});
  check_apart(scale, {source, shift});
  check_apart(shift, {source});
  check_launch(launch, {source, target.buffer, scale, shift});
  if (shape.n == 0) return;
  Byte* const shifts = shift.bytes > 0 ? shift.data : nullptr;
  launch.kernels->quantize(
      {source.data, type, target.buffer.data, target.format.type, target.format.bits, scale.data, shifts, shape},
      launch);
}

void matmul(Buffer input, Index rows, Stored codes, const Scales& scales, Buffer bias, Buffer target, Shape shape,
            Index groups, const Launch& launch) {
  check_grouped_scales(scales, codes.format, shape, groups);
  require(shape.k > 0 && shape.k <= kMaxMatmulColumns, "a matmul must have between 1 and 2^30 columns", shape.k);
  require(codes.format.layout == Layout::kPlain, "the matmul reads the plain layout");
  require(codes.format.bits < 8 || groups == 1, "8-bit codes must have one group in each row", groups);
  check_codes("codes", codes, {shape.n * groups, shape.k / groups});
  check_shape({rows, shape.k});
  check_shape({rows, shape.n});
  const Index size = size_of(scales.type);
  check_buffer("input", input, rows * shape.k * size);
  if (bias.bytes != 0) check_buffer("bias", bias, shape.n * size);
  check_buffer("target", target, rows * shape.n * size);
  const Buffer scale = scales.scale.buffer, shift = shift_buffer(scales);
  check_apart(target, {input, codes.buffer, scale, shift, bias});
  check_launch(launch, {input, codes.buffer, scale, shift, bias, target});
  if (target.bytes == 0) return;
  launch.kernels->matmul({input.data, rows, codes.buffer.data, codes.format, scale.data, shift.data, scales.type,
                          scales.shift && scales.zero_points, bias.bytes > 0 ? bias.data : nullptr, target.data, shape,
                          groups, shape.k / groups},
                         launch);
}

}  // namespace qrepack
