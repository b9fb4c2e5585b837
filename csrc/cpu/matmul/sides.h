// What the CPU's matmuls share: temporary memory, their input as float32, and the rounding of their output.
#pragma once

#include "cpu/simd.h"
#include "jobs.h"

namespace qrepack::cpu::QREPACK_ISA {

// Temporary memory that starts at a cache line. See Note [Inlining across instruction sets] for why it is no vector.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count) : memory_(new Byte[count * sizeof(T) + kCacheLine]) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { delete[] memory_; }

  QREPACK_INLINE T* at(Index index) const {
    return reinterpret_cast<T*>(memory_ + kCacheLine - address_of(memory_) % kCacheLine) + index;
  }

 private:
  Byte* const memory_;
};

QREPACK_INLINE Floats load_floats(const float* from) {
  return Floats::load<Float32>(reinterpret_cast<const Byte*>(from));
}
QREPACK_INLINE void store_floats(Floats floats, float* to) { floats.store<Float32>(reinterpret_cast<Byte*>(to)); }

inline void widen_array(FloatType type, const Byte* from, Index count, float* to) {
  visit_float_type(type, [&](auto tag) {
    using T = decltype(tag);
    Index i = 0;
    for (; i + Floats::kSize <= count; i += Floats::kSize) {
      Floats::load<T>(from + i * sizeof(typename T::Bits)).template store<Float32>(reinterpret_cast<Byte*>(to + i));
    }
    for (; i < count; ++i) to[i] = T::widen(load_element<typename T::Bits>(from, i));
  });
}

// Note [Huge inputs]
// The matmuls sum products of bare codes, and apply the scale afterwards. A code may be 57344 where the weight is far
// under 1, so that sum could overflow although the output fits. The CPU therefore divides a huge row by a power of two,
// and multiplies its outputs by it. A GPU cannot look at a whole row first, so it sums again where the sum overflowed.
constexpr float kHuge = 0x1p64f;

// Divides the values by kHuge if any is above it, and returns the divisor.
inline float shrink_if_huge(float* values, Index count) {
  int is_huge = 0;
  for (Index i = 0; i < count; ++i) is_huge |= (values[i] > kHuge) | (values[i] < -kHuge);
  if (!is_huge) return 1;
  for (Index i = 0; i < count; ++i) values[i] *= 1 / kHuge;
  return kHuge;
}

// The input as float32. Rows are whole cache lines apart, and never a multiple of the size of the cache's ways.
class WideInput {
 public:
  explicit WideInput(const MatmulJob& job, Index room_per_row = 0)
      : stride(round_up(job.shape.k + room_per_row, 2 * kLine) + kLine), memory_(job.rows * stride) {
    values = memory_.at(0);
    for (Index row = 0; row < job.rows; ++row) {
      widen_array(job.type, job.input + row * job.shape.k * size_of(job.type), job.shape.k, values + row * stride);
      values[(row + 1) * stride - 1] = shrink_if_huge(values + row * stride, job.shape.k);
    }
  }

  // What a row was divided by. It lies in the padding after the row.
  float divisor(Index row) const { return values[(row + 1) * stride - 1]; }

  const Index stride;
  float* values;

 private:
  static constexpr Index kLine = kCacheLine / sizeof(float);
  const Scratch<float> memory_;
};

// Rounds the sum of one feature and one row, with its bias, into the target.
inline void store_output(const MatmulJob& job, Index row, Index feature, float sum, float divisor) {
  visit_float_type(job.type, [&](auto tag) {
    using T = decltype(tag);
    const auto element = [&](const Byte* array) { return T::widen(load_element<typename T::Bits>(array, feature)); };
    const float scaled = (job.packing.bits == 8 ? sum * element(job.scale) : sum) * divisor;
    store_element(job.target, row * job.shape.n + feature, T::narrow(job.bias ? scaled + element(job.bias) : scaled));
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
