#include "api.h"

#include "checks.h"

namespace qrepack {

void repack(Stored source, Stored target, Shape shape, const Launch& launch) {
  check_shape(shape);
  const Packing &from = source.packing, &to = target.packing;
  require(from.bits == to.bits && from.type == to.type, "both packings must hold the same kind of codes");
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
  dequantize_panel(source, scales, target, shape, groups, {0, shape.n}, false, launch);
}

void dequantize_panel(Stored source, const Scales& scales, Buffer target, Shape shape, Index groups, Rows panel,
                      bool widens, const Launch& launch) {
  check_grouped_scales(scales, source.packing, shape, groups);
  check_codes("source", source, shape);
  require(panel.first >= 0 && panel.count >= 0 && panel.count <= shape.n - panel.first,
          "the panel must lie inside the weight");
  const bool suits_panels = source.packing.layout == Layout::kPlain || source.packing.layout == Layout::kTinyGemmCpu;
  require((panel.count == shape.n && !widens) || (launch.is_on_cpu() && suits_panels),
          "only the CPU's layouts have panels");
  check_buffer("target", target, panel.count * shape.k * size_of(widens ? FloatType::kFloat32 : scales.type));
  check_apart(target, {source.buffer, scales.scale.buffer, shift_buffer(scales)});
  check_launch(launch, {source.buffer, scales.scale.buffer, shift_buffer(scales), target});
  if (target.bytes == 0) return;
  const bool zero_points = scales.shift && scales.zero_points;
  launch.kernels->dequantize({source.buffer.data, source.packing, scales.scale.buffer.data, shift_buffer(scales).data,
                              scales.type, zero_points, target.data, shape, groups, shape.k / groups, panel, widens},
                             launch);
}

void quantize(Buffer source, FloatType type, Stored target, Buffer scale, Buffer shift, Shape shape,
              const Launch& launch) {
  check_shape(shape);
  require(shape.k > 0, "a group must have a value");
  require(target.packing.layout == Layout::kPlain, "quantizing writes the plain layout");
  check_buffer("source", source, shape.n * shape.k * size_of(type));
  check_codes("target", target, shape);
  check_buffer("scale", scale, shape.n * size_of(type));
  check_buffer("shift", shift, target.packing.bits < 8 ? scale.bytes : 0);
  check_apart(target.buffer, {source, scale, shift});
  check_apart(scale, {source, shift});
  check_apart(shift, {source});
  check_launch(launch, {source, target.buffer, scale, shift});
  if (shape.n == 0) return;
  Byte* const shifts = shift.bytes > 0 ? shift.data : nullptr;
  launch.kernels->quantize(
      {source.data, type, target.buffer.data, target.packing.type, target.packing.bits, scale.data, shifts, shape},
      launch);
}

void matmul(Buffer input, Index rows, Stored codes, const Scales& scales, Buffer bias, Buffer target, Shape shape,
            Index groups, const Launch& launch) {
  if (codes.packing.layout == Layout::kTinyGemmCpu && launch.is_on_cpu()) {
    check_groups(shape, groups);
    check_codes("codes", codes, shape);
    require(!scales.shift && scales.scale.packing.layout == Layout::kTinyGemmCpu, "the scales must be pairs");
    checked_scales("scale", scales.scale, size_of(scales.type), {shape.n, groups});
  } else {
    check_grouped_scales(scales, codes.packing, shape, groups);
    require(codes.packing.layout == Layout::kPlain, "the matmul reads the plain layout");
    require(codes.packing.bits < 8 || groups == 1, "8-bit codes must have one group in each row", groups);
    check_codes("codes", codes, {shape.n * groups, shape.k / groups});
  }
  require(shape.k > 0 && shape.k <= kMaxMatmulColumns, "a matmul must have between 1 and 2^30 columns", shape.k);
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
  launch.kernels->matmul({input.data, rows, codes.buffer.data, codes.packing, scale.data, shift.data, scales.type,
                          scales.shift && scales.zero_points, bias.bytes > 0 ? bias.data : nullptr, target.data, shape,
                          groups, shape.k / groups},
                         launch);
}

void PreparedMatmul::run(Byte* input, Index rows, Byte* codes_at, Byte* scale_at, Byte* shift_at, Byte* bias,
                         Byte* target, const Launch& launch) const {
  check_shape({rows, shape.k});
  check_shape({rows, shape.n});
  Scales placed = scales;
  placed.scale.buffer.data = scale_at;
  if (placed.shift) placed.shift->buffer.data = shift_at;
  const Index size = size_of(scales.type);
  matmul({input, rows * shape.k * size}, rows, {{codes_at, codes.buffer.bytes}, codes.packing}, placed,
         {bias, bias ? shape.n * size : 0}, {target, rows * shape.n * size}, shape, groups, launch);
}

}  // namespace qrepack
