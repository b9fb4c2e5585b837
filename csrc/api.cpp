#include "api.h"

#include <initializer_list>
#include <stdexcept>

#include "cpu/dispatch.h"

namespace qrepack {
namespace {

// Far above any real weight, and small enough that no count of bits or bytes overflows.
constexpr Index kMaxElements = Index{1} << 48;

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

void check_codes(const char* name, Stored codes, Shape shape) {
  const Format& format = codes.format;
  if (format.layout == Layout::kPlain) {
    require(format.bits == 2 || format.bits == 4, "plain codes must have 2 or 4 bits", format.bits);
  } else {
    const int rows = format.block_rows;
    require(format.bits == 4, "tinygemm_cpu codes must have 4 bits", format.bits);
    require(rows == 16 || rows == 32 || rows == 64, "tinygemm_cpu blocks must have 16, 32 or 64 rows", rows);
    require(shape.n % TinyGemmCpu::kRowMultiple == 0, "tinygemm_cpu needs a multiple of 16 rows", shape.n);
    require(shape.k % 2 == 0, "tinygemm_cpu needs an even number of columns", shape.k);
  }
  check_buffer(name, codes.buffer, visit_layout(format, shape, [](auto layout) { return layout.bytes(); }));
}

Index size_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

ScaleArray checked_scales(const char* name, Stored stored, Index element_bytes, Shape counts) {
  const ScaleOrder order =
      visit_layout(stored.format, counts, [&](auto layout) { return layout.scale_order(counts.n, counts.k); });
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

const cpu::Kernels& kernels_of(const Launch& launch) {
  require(launch.threads >= 1, "at least one thread is needed", launch.threads);
  return cpu::kernels_for(launch.isa);
}

}  // namespace

void repack(Stored source, Stored target, Shape shape, const Launch& launch) {
  check_shape(shape);
  require(source.format.bits == 4, "the source's codes must have 4 bits", source.format.bits);
  require(target.format.bits == 4, "the target's codes must have 4 bits", target.format.bits);
  require(shape.n % 2 == 0, "repacking needs an even number of rows", shape.n);
  check_codes("source", source, shape);
  check_codes("target", target, shape);
  check_apart(target.buffer, {source.buffer});
  const cpu::Kernels& kernels = kernels_of(launch);
  if (target.buffer.bytes == 0) return;
  kernels.repack({source.buffer.data, source.format, target.buffer.data, target.format, shape}, launch.threads);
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
  const Buffer source_shift = source.shift ? source.shift->buffer : Buffer{};
  check_apart(target_scale.buffer, {source.scale.buffer, source_shift, target_shift});
  check_apart(target_shift, {source.scale.buffer, source_shift});
  const cpu::Kernels& kernels = kernels_of(launch);
  if (n * groups == 0) return;
  kernels.convert_scales({scale, shift, target, {target_shift.data, target.order}, source.type, n, groups},
                         launch.threads);
}

void dequantize(Stored source, const Scales& scales, Buffer target, Shape shape, Index groups, const Launch& launch) {
  const Shape counts{shape.n, groups};
  check_shape(shape);
  check_shape(counts);
  require(groups > 0 && shape.k % groups == 0, "the number of groups must divide the number of columns", groups);
  require(scales.shift && scales.shift->format.layout == Layout::kPlain && scales.scale.format.layout == Layout::kPlain,
          "dequantizing needs scales and shifts in the plain layout");
  check_codes("source", source, shape);
  const ScaleArray scale = checked_scales("scale", scales.scale, size_of(scales.type), counts);
  const ScaleArray shift = checked_shifts(scales, counts);
  check_buffer("target", target, shape.n * shape.k * size_of(scales.type));
  check_apart(target, {source.buffer, scales.scale.buffer, scales.shift->buffer});
  const cpu::Kernels& kernels = kernels_of(launch);
  if (target.bytes == 0) return;
  kernels.dequantize({source.buffer.data, source.format, scale.data, shift.data, scales.type, scales.zero_points,
                      target.data, shape, groups},
                     launch.threads);
}

}  // namespace qrepack
