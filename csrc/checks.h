// What the entry points check. Each of these throws std::invalid_argument.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "api.h"

namespace qrepack {

// Far above any real weight, and small enough that no count of bits or bytes overflows.
constexpr Index kMaxElements = Index{1} << 48;
// The CUDA matmul counts columns in 32 bits.
constexpr Index kMaxMatmulColumns = Index{1} << 30;

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

inline void require(bool holds, const char* rule, Index found) {
  if (!holds) throw std::invalid_argument(std::string(rule) + ", got " + std::to_string(found));
}

inline void check_shape(Shape shape) {
  require(shape.n >= 0 && shape.n <= kMaxElements, "the number of rows must be between 0 and 2^48", shape.n);
  require(shape.k >= 0 && shape.k <= kMaxElements / (shape.n > 0 ? shape.n : 1),
          "the number of columns must give between 0 and 2^48 elements", shape.k);
}

inline void check_buffer(const char* name, Buffer buffer, Index bytes) {
  if (buffer.bytes != bytes) {
    throw std::invalid_argument(std::string(name) + " must hold " + std::to_string(bytes) + " bytes, got " +
                                std::to_string(buffer.bytes));
  }
  if (bytes > 0 && buffer.data == nullptr) throw std::invalid_argument(std::string(name) + " has no memory");
}

inline void check_apart(Buffer written, std::initializer_list<Buffer> others) {
  const auto begin = [](Buffer buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data); };
  for (const Buffer other : others) {
    if (begin(written) < begin(other) + other.bytes && begin(other) < begin(written) + written.bytes) {
      throw std::invalid_argument("an output must not overlap another buffer");
    }
  }
}

inline void check_packing(const Packing& packing) {
  const int bits = packing.bits, rows = packing.block_rows, tiles = packing.inner_k_tiles;
  if (packing.layout == Layout::kPlain) {
    require(bits == 2 || bits == 4 || bits == 8, "plain codes must have 2, 4 or 8 bits", bits);
  } else {
    require(bits == (packing.layout == Layout::kMarlin8 ? 8 : 4), "marlin8 holds 8 bits and the other layouts 4", bits);
  }
  require((bits < 8) == (packing.type == CodeType::kUnsigned),
          "codes are unsigned if they have under 8 bits, and only then", bits);
  if (packing.layout == Layout::kTinyGemmCpu) {
    require(rows == 16 || rows == 32 || rows == 64, "tinygemm_cpu blocks must have 16, 32 or 64 rows", rows);
  }
  if (packing.layout == Layout::kTinyGemmCuda) {
    require(tiles == 2 || tiles == 4 || tiles == 8, "tinygemm_cuda must have 2, 4 or 8 inner k tiles", tiles);
  }
}

inline void check_multiple(Index count, Index multiple, const char* noun) {
  if (count % multiple == 0) return;
  throw std::invalid_argument("the layout needs a multiple of " + std::to_string(multiple) + " " + noun + ", got " +
                              std::to_string(count));
}

inline void check_codes(const char* name, Stored codes, Shape shape) {
  check_packing(codes.packing);
  visit_layout(codes.packing, shape, [&](auto layout) {
    check_multiple(shape.n, layout.multiple().n, "rows");
    check_multiple(shape.k, layout.multiple().k, "columns");
    check_buffer(name, codes.buffer, layout.bytes());
  });
}

inline ScaleArray checked_scales(const char* name, Stored stored, Index element_bytes, Shape counts) {
  const ScaleOrder order =
      visit_layout(stored.packing, counts, [&](auto layout) { return layout.scale_order(counts.n, counts.k); });
  if (order.shuffle != RowShuffle::kNone) check_multiple(counts.n, ScaleOrder::kShuffledRows, "rows");
  check_buffer(name, stored.buffer, counts.n * counts.k * element_bytes << order.interleaved());
  return {stored.buffer.data, order};
}

inline ScaleArray checked_shifts(const Scales& scales, Shape counts) {
  if (!scales.shift) return {};
  ScaleArray shifts = checked_scales("shift", *scales.shift, scales.zero_points ? 1 : size_of(scales.type), counts);
  if (scales.zero_points) {
    require(scales.shift->packing.layout == Layout::kPlain, "zero-points must be in the plain layout");
    shifts.order.form = ShiftForm::kZeroPoint;
  }
  if (shifts.order.interleaved() && scales.shift->buffer.bytes > 0) shifts.data += size_of(scales.type);
  return shifts;
}

inline void check_launch(const Launch& launch, std::initializer_list<Buffer> buffers) {
  require(launch.threads >= 1, "at least one thread is needed", launch.threads);
  for (const Buffer buffer : buffers) {
    const auto excess = Index(reinterpret_cast<std::uintptr_t>(buffer.data) % launch.kernels->alignment);
    require(excess == 0, "buffers on a GPU must start 0 bytes past a multiple of 16", excess);
  }
}

inline Buffer shift_buffer(const Scales& scales) { return scales.shift ? scales.shift->buffer : Buffer{}; }

inline void check_groups(Shape shape, Index groups) {
  check_shape(shape);
  check_shape({shape.n, groups});
  require(groups > 0 && shape.k % groups == 0, "the number of groups must divide the number of columns", groups);
}

inline void check_grouped_scales(const Scales& scales, const Packing& codes, Shape shape, Index groups) {
  const Shape counts{shape.n, groups};
  check_groups(shape, groups);
  require(scales.shift.has_value() == (codes.bits < 8), "codes have shifts if they have under 8 bits, and only then");
  require(scales.scale.packing.layout == Layout::kPlain &&
              (!scales.shift || scales.shift->packing.layout == Layout::kPlain),
          "the scales and shifts must be in the plain layout");
  checked_scales("scale", scales.scale, size_of(scales.type), counts);
  checked_shifts(scales, counts);
}

}  // namespace qrepack
