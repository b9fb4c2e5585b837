// Multiplies by tinygemm_cpu codes one row at a time, and sums in float32. torch's kernel is as fast from two rows on.
//
// A vector holds the codes of several features for one k, so each lane has a sum of its own. The scale and the mid are
// applied once for a whole group: sum((code - 8) * x) * scale + sum(x) * mid.
#pragma once

#include "cpu/isas.h"
#include "cpu/matmul/sides.h"
#include "cpu/parallel.h"

namespace qrepack::cpu::QREPACK_ISA {

class BlockProducts {
 public:
  static constexpr Index kStrip = 2 * Floats::kSize;  // In bytes of one k.

  BlockProducts(const MatmulJob& job, TinyGemmCpu::Block block) : job_(job), block_(block) {}

  void run(Index row, const float* inputs, const float* group_sums, float divisor) {
    float totals[kMostRows] = {};
    for (Index group = 0; group < job_.groups; ++group) {
      const Byte* const pairs = job_.scale + 2 * (group * job_.shape.n + block_.first_row) * size_of(job_.type);
      prefetch_range(address_of(pairs) + 2 * block_.rows * size_of(job_.type), 2 * block_.rows * size_of(job_.type));
      widen_array(job_.type, pairs, 2 * block_.rows, pairs_);
      const Index first = group * job_.group_size;
      // An infinite input would turn into NaN if its code and its mid were summed apart.
      if (block_.rows / 2 % kStrip != 0 || group_sums[group] * 0 != 0) {
        add_singly(first, inputs + first, totals);
        continue;
      }
      for (Index strip = 0; strip < block_.rows / 2; strip += kStrip) sum_strip(first, strip, inputs + first);
      // These sums are in the order of the nibbles.
      const Index half = block_.rows / 2;
      if (block_.pairs_halves) {
        for (Index i = 0; i < block_.rows; ++i)
          totals[i] += sums_[i] * pairs_[2 * i] + group_sums[group] * pairs_[2 * i + 1];
      } else {
        for (Index i = 0; i < block_.rows; ++i)
          totals[i] += sums_[i % 2 * half + i / 2] * pairs_[2 * i] + group_sums[group] * pairs_[2 * i + 1];
      }
    }
    for (Index i = 0; i < block_.rows; ++i) store_output(job_, row, block_.first_row + i, totals[i], divisor);
  }

 private:
  static constexpr Index kMostRows = 64, kBytesAhead = 2048;

  QREPACK_INLINE void sum_strip(Index first, Index strip, const float* inputs) {
    GroupValues nibbles[2];
    Floats sums[2][2];
    for (int i = 0; i < 4; ++i) sums[i / 2][i % 2] = Floats::all(0);
    for (int nibble = 0; nibble < 2; ++nibble) nibbles[nibble].set(1, kMidCode, 4 * nibble, 4);
    const Index stride = block_.rows / 2;
    const Byte* const codes = job_.codes + block_.byte(first, strip);
    for (Index k = 0, size = job_.group_size; k < size; ++k) {
      prefetch_range(address_of(codes) + k * stride + kBytesAhead, 1);
      const Floats input = Floats::all(inputs[k]);
      for (int nibble = 0; nibble < 2; ++nibble) {
        Floats values[2];
        nibbles[nibble].look_up(codes + k * stride, values);
        for (int i = 0; i < 2; ++i) sums[nibble][i] = multiply_add(values[i], input, sums[nibble][i]);
      }
    }
    for (int i = 0; i < 4; ++i) {
      float* const to = sums_ + i / 2 * stride + strip + i % 2 * Floats::kSize;
      sums[i / 2][i % 2].store<Float32>(reinterpret_cast<Byte*>(to));
    }
  }

  void add_singly(Index first, const float* inputs, float* totals) const {
    for (Index k = 0; k < job_.group_size; ++k) {
      for (Index c = 0; c < block_.rows / 2; ++c) {
        const Byte both = job_.codes[block_.byte(first + k, c)];
        const Index low = block_.low_row(c), high = block_.high_row(c);
        totals[low] += ((float(both & 15) - kMidCode) * pairs_[2 * low] + pairs_[2 * low + 1]) * inputs[k];
        totals[high] += ((float(both >> 4) - kMidCode) * pairs_[2 * high] + pairs_[2 * high + 1]) * inputs[k];
      }
    }
  }

  const MatmulJob& job_;
  const TinyGemmCpu::Block block_;
  float pairs_[2 * kMostRows], sums_[kMostRows];
};

inline void multiply_tinygemm(const MatmulJob& job, const Launch& launch) {
#if defined(QREPACK_ISA_AVX512)
  if (job.packing.block_rows / 2 < BlockProducts::kStrip) return avx2::kKernels.matmul(job, launch);
#endif
  const TinyGemmCpu layout = {job.shape, job.packing.block_rows, job.packing.pairs_halves};
  const WideInput input(job, /*room_per_row=*/job.groups);
  for (Index row = 0; row < job.rows; ++row) {
    float *const inputs = input.values + row * input.stride, *const group_sums = inputs + job.shape.k;
    for (Index group = 0; group < job.groups; ++group) {
      float sum = 0;
      for (Index k = 0; k < job.group_size; ++k) sum += inputs[group * job.group_size + k];
      group_sums[group] = sum;
    }
    parallel_for(ceil_div(job.shape.n, layout.block_rows), job.shape.n * job.shape.k, launch.threads,
                 [&](Index begin, Index end) {
                   for (Index block = begin; block < end; ++block)
                     BlockProducts(job, layout.block_at(block * layout.block_rows))
                         .run(row, inputs, group_sums, input.divisor(row));
                 });
  }
}

}  // namespace qrepack::cpu::QREPACK_ISA
