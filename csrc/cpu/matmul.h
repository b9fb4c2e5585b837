// Multiplies a few rows by plain codes, and sums in float32.
//
// A few features and a few rows are taken together, as many as have room for their sums in the registers. Each code is
// decoded there and never stored, so the memory is read once, and at the size of the codes.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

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

// The input as float32. Rows are whole cache lines apart, and never a multiple of the size of the cache's ways.
class WideInput {
 public:
  explicit WideInput(const MatmulJob& job)
      : stride(round_up(job.shape.k, 2 * kLine) + kLine), memory_(new float[job.rows * stride + kLine]) {
    values = memory_ + (kCacheLine - address_of(reinterpret_cast<Byte*>(memory_)) % kCacheLine) / sizeof(float);
    for (Index row = 0; row < job.rows; ++row) {
      widen_array(job.type, job.input + row * job.shape.k * size_of(job.type), job.shape.k, values + row * stride);
    }
  }
  WideInput(const WideInput&) = delete;
  ~WideInput() { delete[] memory_; }

  const Index stride;
  float* values;

 private:
  static constexpr Index kLine = kCacheLine / sizeof(float);
  float* const memory_;
};

// Rounds the sum of one feature and one row, with its bias, into the target.
inline void store_output(const MatmulJob& job, Index row, Index feature, float sum) {
  visit_float_type(job.type, [&](auto tag) {
    using T = decltype(tag);
    const auto element = [&](const Byte* array) { return T::widen(load_element<typename T::Bits>(array, feature)); };
    const float scaled = job.format.bits == 8 ? sum * element(job.scale) : sum;
    store_element(job.target, row * job.shape.n + feature, T::narrow(job.bias ? scaled + element(job.bias) : scaled));
  });
}

template <class Code, int Features, int Rows>
class Products {
 public:
  // Turns past the last feature repeat it, and their sums are dropped.
  static void run(const MatmulJob& job, const WideInput& input, Index first_turn, Index first_row) {
    const Index bytes = job.plain_bytes(), size = job.group_size;
    Index features[Features], next_byte[Features];
    int first_bit[Features] = {};
    for (int f = 0; f < Features; ++f) {
      features[f] = lesser(job.feature_at(first_turn + f), job.shape.n - 1);
      next_byte[f] = features[f] * job.shape.k;
    }
    // The codes of the next turns lie this far on.
    const Index ahead = ceil_div(Features, Index{1} << job.log2_of_parts()) * job.shape.k;

    Floats sums[Features][Rows];
    for (int i = 0; i < Features * Rows; ++i) sums[i / Rows][i % Rows] = Floats::all(0);
    float rests[Features][Rows] = {};
    [[maybe_unused]] float scales[Features][kGroupsAtOnce], shifts[Features][kGroupsAtOnce];
    const float* inputs = input.values + first_row * input.stride;
    for (Index first_group = 0; first_group < job.groups; first_group += kGroupsAtOnce) {
      const Index groups = lesser(kGroupsAtOnce, job.groups - first_group);
      for (int f = 0; kIsPacked && f < Features; ++f) {
        widen_groups(job, features[f] * job.groups + first_group, groups, scales[f], shifts[f]);
      }
      for (Index group = 0; group < groups; ++group, inputs += size) {
        const Byte* codes[Features];
        GroupValues values[Features];
        for (int f = 0; f < Features; ++f) {
          for (; next_byte[f] >= bytes; next_byte[f] -= bytes) first_bit[f] += job.format.bits;
          codes[f] = job.codes + next_byte[f], next_byte[f] += size;
          if constexpr (kIsPacked) values[f].set(scales[f][group], shifts[f][group], first_bit[f], job.format.bits);
        }
        Index k = 0;
        for (; k + kStep <= size; k += kStep) {
          if (k % kCacheLine == 0) {
            for (int f = 0; f < Features; f += kIsPacked ? 2 : 1) prefetch_range(address_of(codes[f]) + k + ahead, 1);
          }
          for (int f = 0; f < Features; ++f) {
            Floats weights[2];
            decode(values[f], codes[f] + k, weights);
            for (int half = 0; half < 2; ++half) {
              for (int row = 0; row < Rows; ++row) {
                const float* const at = inputs + row * input.stride + k + half * Floats::kSize;
                sums[f][row] =
                    multiply_add(weights[half], Floats::load<Float32>(reinterpret_cast<const Byte*>(at)), sums[f][row]);
              }
            }
          }
        }
        for (int f = 0; k < size && f < Features; ++f) {
          add_rest(values[f], codes[f] + k, size - k, inputs + k, input.stride, rests[f]);
        }
      }
    }

    float totals[Features][Rows];
    for (int i = 0; i < Features * Rows; ++i) totals[i / Rows][i % Rows] = sum_of(sums[i / Rows][i % Rows]);
    for (int f = 0; f < Features; ++f) {
      for (int row = 0; row < Rows && job.feature_at(first_turn + f) < job.shape.n; ++row) {
        store_output(job, first_row + row, features[f], (totals[f][row] + rests[f][row]) * factor_of<Code>());
      }
    }
  }

 private:
  static constexpr bool kIsPacked = std::is_same_v<Code, Unsigned>;
  static constexpr Index kStep = 2 * Floats::kSize, kGroupsAtOnce = 64;

  static void widen_groups(const MatmulJob& job, Index first, Index count, float* scales, float* shifts) {
    widen_array(job.type, job.scale + first * size_of(job.type), count, scales);
    if (!job.zero_points) return widen_array(job.type, job.shift + first * size_of(job.type), count, shifts);
    for (Index i = 0; i < count; ++i) shifts[i] = scales[i] * float(job.shift[first + i]);
  }

  static QREPACK_INLINE void decode(const GroupValues& values, const Byte* codes, Floats (&weights)[2]) {
    if constexpr (kIsPacked) {
      values.look_up(codes, weights);
    } else {
      numbers_of<Code>(codes, weights);
    }
  }

  // Takes the end of a group, which fills no whole step.
  static QREPACK_INLINE void add_rest(const GroupValues& values, const Byte* codes, Index count, const float* inputs,
                                      Index stride, float (&sums)[Rows]) {
    Byte padded[kStep] = {};
    for (Index i = 0; i < lesser(count, kStep); ++i) padded[i] = codes[i];
    Floats weights[2];
    decode(values, padded, weights);
    float each[kStep];
    for (int half = 0; half < 2; ++half)
      weights[half].store<Float32>(reinterpret_cast<Byte*>(each + half * Floats::kSize));
    for (int row = 0; row < Rows; ++row) {
      for (Index i = 0; i < count; ++i) sums[row] += each[i] * inputs[row * stride + i];
    }
  }
};

// A band's codes stay in the cache while each batch of rows passes over them.
constexpr int kTurnsPerBand = 4;

template <class Code, int Rows>
void multiply_band(const MatmulJob& job, const WideInput& input, Index first_turn, Index first_row) {
  constexpr int kFeatures = Rows <= 2 || kVectorRegisters >= 32 ? 4 : 2;
  for (; first_row + Rows <= job.rows; first_row += Rows) {
    for (int turn = 0; turn < kTurnsPerBand; turn += kFeatures) {
      Products<Code, kFeatures, Rows>::run(job, input, first_turn + turn, first_row);
    }
  }
  if constexpr (Rows > 1) multiply_band<Code, Rows - 1>(job, input, first_turn, first_row);
}

inline void multiply_codes(const MatmulJob& job, const Launch& launch) {
  const WideInput input(job);
  visit_code_type(job.format.type, [&](auto code) {
    const Index work = job.shape.n * job.shape.k * job.rows;
    parallel_for(ceil_div(job.turns(), kTurnsPerBand), work, launch.threads, [&](Index begin, Index end) {
      for (Index band = begin; band < end; ++band)
        multiply_band<decltype(code), 4>(job, input, band * kTurnsPerBand, 0);
    });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
