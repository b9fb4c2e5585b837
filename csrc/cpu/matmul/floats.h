// Multiplies a few rows by plain codes, each converted to float32. It takes what the integer kernels cannot.
//
// A few features and a few rows are taken together, as many as have room for their sums in the registers. Each code is
// decoded there and never stored, so the memory is read once, and at the size of the codes.
#pragma once

#include "cpu/matmul/sides.h"
#include "cpu/matmul/tinygemm.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

// The 4-bit codes of an even number of features. Two turns in a row then read the two halves of the same bytes.
struct PairedNibbles : Unsigned {};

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
      if constexpr (kIsPaired) next_byte[f] = lesser((first_turn + f) / 2, job.shape.n / 2 - 1) * job.shape.k;
    }
    // The codes of some later turns lie this far on.
    const Index ahead = round_up(kLeastAhead, ceil_div(Features, Index{1} << job.log2_of_parts()) * job.shape.k);

    Floats sums[Features][Rows * kChains];
    for (int f = 0; f < Features; ++f) {
      for (Floats& sum : sums[f]) sum = Floats::all(0);
    }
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
          if constexpr (kIsPaired) {
            codes[f] = job.codes + next_byte[f & ~1] + (first_group + group) * size;
            values[f].set(scales[f][group], shifts[f][group], f % 2 * 4, 4);
            continue;
          }
          for (; next_byte[f] >= bytes; next_byte[f] -= bytes) first_bit[f] += job.packing.bits;
          codes[f] = job.codes + next_byte[f], next_byte[f] += size;
          if constexpr (kIsPacked) values[f].set(scales[f][group], shifts[f][group], first_bit[f], job.packing.bits);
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
                Floats& sum = sums[f][row + half % kChains * Rows];
                sum = multiply_add(weights[half], Floats::load<Float32>(reinterpret_cast<const Byte*>(at)), sum);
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
    for (int i = 0; i < Features * Rows; ++i) {
      const int f = i / Rows, row = i % Rows;
      totals[f][row] = sum_of(kChains == 1 ? sums[f][row] : sums[f][row] + sums[f][row + (kChains - 1) * Rows]);
    }
    for (int f = 0; f < Features; ++f) {
      for (int row = 0; row < Rows && job.feature_at(first_turn + f) < job.shape.n; ++row) {
        store_output(job, first_row + row, features[f],
                     (totals[f][row] + rests[f][row]) * factor_of<std::conditional_t<kIsPacked, Unsigned, Code>>(),
                     input.divisor(first_row + row));
      }
    }
  }

 private:
  static constexpr bool kIsPacked = std::is_base_of_v<Unsigned, Code>, kIsPaired = std::is_same_v<Code, PairedNibbles>;
  static constexpr Index kStep = 2 * Floats::kSize, kGroupsAtOnce = 64, kLeastAhead = 8 << 10;
  // Each addition waits for the one before it, so a few sums are split in two.
  static constexpr int kChains = Features * Rows < 4 ? 2 : 1;

  static void widen_groups(const MatmulJob& job, Index first, Index count, float* scales, float* shifts) {
    count = lesser(round_up(count, Floats::kSize), job.shape.n * job.groups - first);  // Whole vectors are faster.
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
  // Packed codes also need registers for the scale and the shift of each feature.
  constexpr int kFeatures = (Rows <= 2 && !std::is_base_of_v<Unsigned, Code>) || kVectorRegisters >= 32 ? 4 : 2;
  for (; first_row + Rows <= job.rows; first_row += Rows) {
    for (int turn = 0; turn < kTurnsPerBand; turn += kFeatures) {
      Products<Code, kFeatures, Rows>::run(job, input, first_turn + turn, first_row);
    }
  }
  if constexpr (Rows > 1) multiply_band<Code, Rows - 1>(job, input, first_turn, first_row);
}

template <class Code>
void multiply_bands(const MatmulJob& job, int threads) {
  const WideInput input(job);
  parallel_for(ceil_div(job.turns(), kTurnsPerBand), job.shape.n * job.shape.k * job.rows, threads,
               [&](Index begin, Index end) {
                 for (Index band = begin; band < end; ++band)
                   multiply_band<Code, 4>(job, input, band * kTurnsPerBand, 0);
               });
}

void multiply_floats(const MatmulJob& job, const Launch& launch) {
  if (job.packing.layout == Layout::kTinyGemmCpu) return multiply_tinygemm(job, launch);
  if (job.packing.bits == 4 && job.shape.n % 2 == 0) return multiply_bands<PairedNibbles>(job, launch.threads);
  visit_code_type(job.packing.type, [&](auto code) { multiply_bands<decltype(code)>(job, launch.threads); });
}

}  // namespace qrepack::cpu::QREPACK_ISA
