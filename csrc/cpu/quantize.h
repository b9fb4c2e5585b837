// Floats to scales and plain codes. See Note [Quantizing].
//
// Groups are taken a few at a time. One pass finds their extremes, and a second, from the L1 cache, their codes. The
// second also prefetches the next groups, so that memory is read while the arithmetic runs.
//
// Other layouts are repacked afterwards. Their tiles would read the floats in short, strided pieces, which costs as
// much.
#pragma once

#include "cpu/encoder.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

constexpr Index kMaxBatch = 16;

// Each row is one group.
template <class T, class Code>
void quantize_batch(const QuantizeJob& job, Index first_group, Index groups, Byte* codes, int first_bit) {
  using Bits = typename T::Bits;
  constexpr Index kBytes = sizeof(Bits), kPerVector = Bytes::kSize / kBytes;
  const Index size = job.shape.k, vectors = size / kPerVector;
  const Index stride = size * kBytes;
  const Byte* const first = job.source + first_group * stride;

  Byte lows[kMaxBatch * kBytes] = {}, highs[kMaxBatch * kBytes] = {};
  for (Index g = 0; g < groups; ++g) {
    Extremes<Bits> extremes = vectors > 0 ? extremes_of_vectors<Bits>(first + g * stride, vectors) : Extremes<Bits>{};
    for (Index i = vectors * kPerVector; i < size; ++i) extremes.add(load_element<Bits>(first + g * stride, i));
    store_element(lows, g, extremes.low());
    store_element(highs, g, extremes.high());
  }

  const CodeRange range = code_range(job.codes, job.bits);
  const Floats bottom = Floats::all(range.bottom), top = Floats::all(range.top);
  Byte scale_bits[kMaxBatch * kBytes];
  float scales[kMaxBatch], reciprocals[kMaxBatch], shifts[kMaxBatch];
  for (Index g = 0; g < groups; g += Floats::kSize) {
    const Floats low = Floats::load<T>(lows + g * kBytes), high = Floats::load<T>(highs + g * kBytes);
    const Floats span = std::is_same_v<Code, Unsigned> ? (high - low).template rounded<T>()
                                                       : greater_of(magnitude_of(low), magnitude_of(high));
    const Floats nan_unless_finite = (low - low) + (high - high);
    (span / top + nan_unless_finite).template store<T>(scale_bits + g * kBytes);
    const Floats scale = Floats::load<T>(scale_bits + g * kBytes);
    scale.store<Float32>(reinterpret_cast<Byte*>(scales + g));
    (Floats::all(1) / scale).store<Float32>(reinterpret_cast<Byte*>(reciprocals + g));
    (Floats::all(0) - low).store<Float32>(reinterpret_cast<Byte*>(shifts + g));
  }

  const Index ahead = groups * stride;
  for (Index g = 0; g < groups; ++g) {
    const Index group = first_group + g;
    store_element(job.scale, group, load_element<Bits>(scale_bits, g));
    if (job.shift != nullptr)
      store_element(job.shift, group, Bits(load_element<Bits>(lows, g) ^ Extremes<Bits>::kSign));
    const Floats scale = Floats::all(scales[g]), reciprocal = Floats::all(reciprocals[g]);
    const Floats shift = Floats::all(shifts[g]);
    const Byte* const from = first + g * stride;
    Byte* const to = codes + g * size;
    if (is_ordinary(scales[g])) {
      Encoder<T, Code, true>{scale, reciprocal, shift, bottom, top}.write(from, size, ahead, to, first_bit);
    } else {
      Encoder<T, Code, false>{scale, reciprocal, shift, bottom, top}.write(from, size, ahead, to, first_bit);
    }
  }
}

// The rows that share a row of bytes follow each other while it is in the cache.
template <class T, class Code>
void quantize_rows(const QuantizeJob& job, int threads) {
  constexpr Index kBatchValues = 2048;
  const Index n = job.shape.n, k = job.shape.k, byte_rows = Plain{job.shape, job.bits}.byte_rows();
  const Index step = lesser(kMaxBatch, ceil_div(kBatchValues, k));
  parallel_for(byte_rows, n * k, threads, [&](Index begin, Index end) {
    for (Index byte_row = begin; byte_row < end; byte_row += step) {
      int bit = 0;
      for (Index row = byte_row; row < n; row += byte_rows, bit += job.bits) {
        quantize_batch<T, Code>(job, row, lesser(lesser(step, end - byte_row), n - row), job.target + byte_row * k,
                                bit);
      }
    }
  });
}

inline void quantize_floats(const QuantizeJob& job, const Launch& launch) {
  visit_float_type(job.type, [&](auto type) {
    visit_code_type(job.codes, [&](auto code) { quantize_rows<decltype(type), decltype(code)>(job, launch.threads); });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
