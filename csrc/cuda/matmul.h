// Multiplies a few rows by plain codes, and sums in float32. See Note [Phases].
//
// A team of threads takes four output features and `Rows` rows of the input. In the first phase each thread sums the
// products of its own columns, so that each input that it widens serves four features. In the second phase one thread
// adds up the team's sums for each output.
#pragma once

#include <math.h>

#include "cuda/decode.h"
#include "jobs.h"

namespace qrepack::cuda {

constexpr int kFeaturesPerTeam = 4;

// A job, and how the grid shares it.
struct MatmulPlan : MatmulJob {
  int log2_of_team;
  Index bytes;

  // Whether a thread can take a whole vector of codes at a time, and find it with 32-bit arithmetic.
  bool has_vectors() const { return group_size % kVectorBytes == 0 && bytes >= shape.k && bytes < Index{1} << 31; }

  static MatmulPlan of(const MatmulJob& job) {
    int log2_of_team = 5;
    while (log2_of_team < 7 && (4 * kVectorBytes << log2_of_team) <= job.shape.k) ++log2_of_team;
    return {job, log2_of_team, job.plain_bytes()};
  }
};

// What a thread reads in one step.
enum class Reading { kBytes, kPackedCodes, kOneCode };

template <class T, Reading Kind, int Rows>
struct MatmulKernel {
  using Job = MatmulPlan;
  static constexpr bool kIsPackedFloat32 = Kind == Reading::kPackedCodes && std::is_same_v<T, Float32>;
  static constexpr int kBlocksPerMultiprocessor = Rows == 8 ? 1 : Rows == 4 || kIsPackedFloat32 ? 2 : 3;
  static constexpr int kSums = kFeaturesPerTeam * Rows;

  struct Shared {
    // The padding puts the sums of consecutive outputs into different banks.
    alignas(kVectorBytes) float sums[kSums][kThreads + 4];
  };

  static Index blocks(const Job& job) {
    return ceil_div(ceil_div(job.turns(), kFeaturesPerTeam), kThreads >> job.log2_of_team) * ceil_div(job.rows, Rows);
  }

  QREPACK_INLINE static void load(const Job& job, unsigned block, int thread, Shared& shared) {
    const Team team = team_at(job, block, thread >> job.log2_of_team);
    const int member = thread & ((1 << job.log2_of_team) - 1);
    Sums sums = {};
    visit_code_type(job.packing.type, [&](auto code) {
      using Code = decltype(code);
      if constexpr (Kind == Reading::kOneCode) {
        sum_singly<Code>(job, team, member, sums);
      } else if constexpr ((Kind == Reading::kPackedCodes) == std::is_same_v<Code, Unsigned>) {
        sum_vectors<Code>(job, team, member, sums);
      }
    });
    QREPACK_UNROLL
    for (int i = 0; i < kSums; ++i) shared.sums[i][thread] = sums[i % kFeaturesPerTeam][i / kFeaturesPerTeam];
  }

  QREPACK_INLINE static void store(const Job& job, unsigned block, int thread, const Shared& shared) {
    const int index = thread / kSums, output = thread % kSums, members = 1 << job.log2_of_team;
    if (index * members >= kThreads) return;
    const Team team = team_at(job, block, index);
    const Index feature = job.feature_at(team.first_turn + output % kFeaturesPerTeam);
    const Index row = team.first_row + output / kFeaturesPerTeam;
    if (feature >= job.shape.n || row >= job.rows) return;
    const float scale = job.packing.bits == 8 ? element(job.scale, feature) : 1;
    const float bias = job.bias == nullptr ? 0 : element(job.bias, feature);
    const auto* const sums = reinterpret_cast<const Byte*>(&shared.sums[output][index * members]);
    float totals[4] = {};
    for (int member = 0; member < members; member += 4) {
      const auto four = cuda::load<Run<float, 4>>(sums + member * sizeof(float));
      QREPACK_UNROLL
      for (int i = 0; i < 4; ++i) totals[i] += four.elements[i];
    }
    const float total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    float product = total * scale;
    if constexpr (Kind != Reading::kPackedCodes && !std::is_same_v<T, Float16>) {
      if (job.packing.bits == 8 && total * 0 != 0) product = sum_of_scaled_bytes(job, feature, row, scale);
    }
    cuda::store(job.target + (row * job.shape.n + feature) * kBytes, narrow<T>(product + bias));
  }

 private:
  using Bits = typename T::Bits;
  using Sums = float[kFeaturesPerTeam][Rows];
  static constexpr int kBytes = sizeof(Bits), kInputsPerVector = kVectorBytes / kBytes;

  struct Team {
    Index first_turn, first_row;
  };

  // Consecutive blocks take the same features, so that all but the first find their codes in the cache.
  QREPACK_INLINE static Team team_at(const Job& job, unsigned block, int index_in_block) {
    const auto batches = unsigned(ceil_div(job.rows, Rows));
    const Index team = Index{block / batches} * (kThreads >> job.log2_of_team) + index_in_block;
    return {team * kFeaturesPerTeam, Index{block % batches} * Rows};
  }

  // Features and rows past the end repeat the last one, and the second phase drops their sums.
  QREPACK_INLINE static Index feature_of(const Job& job, Team team, int which) {
    return lesser(job.feature_at(team.first_turn + which), job.shape.n - 1);
  }

  QREPACK_INLINE static float element(const Byte* array, Index index) {
    return widen<T>(cuda::load<Bits>(array + index * kBytes));
  }

  struct Group {
    float scale, shift;
  };

  QREPACK_INLINE static Group group_at(const Job& job, Index index) {
    const float scale = element(job.scale, index);
    return {scale, job.zero_points ? scale * byte_minus(job.shift[index], 0, 0) : element(job.shift, index)};
  }

  // A feature's codes may reach the weight's last byte, and go on in the next bits of its first.
  QREPACK_INLINE static Position locate(const Job& job, Index feature, Index column) {
    Position at = {feature * job.shape.k + column, 0};
    for (; at.byte >= job.bytes; at.byte -= job.bytes) at.bit += job.packing.bits;
    return at;
  }

  template <class Code>
  QREPACK_INLINE static void sum_vectors(const Job& job, Team team, int member, Sums& sums) {
    constexpr bool kIsPacked = std::is_same_v<Code, Unsigned>;
    const int columns = int(job.shape.k), step = kVectorBytes << job.log2_of_team, first = member * kVectorBytes;
    const int last_row = int(lesser(job.rows - team.first_row, Rows)) - 1;
    const Byte* input = job.input + (team.first_row * job.shape.k + first) * kBytes;
    const Word mask = 0x01010101u * ((1u << job.packing.bits) - 1);
    const auto bytes = unsigned(job.bytes);
    unsigned next_bytes[kFeaturesPerTeam], first_bits[kFeaturesPerTeam], first_groups[kFeaturesPerTeam];
    Word nans[kFeaturesPerTeam] = {};
    QREPACK_UNROLL
    for (int f = 0; f < kFeaturesPerTeam; ++f) {
      const Index feature = feature_of(job, team, f);
      const Position at = kIsPacked ? locate(job, feature, first) : Position{feature * job.shape.k + first, 0};
      next_bytes[f] = unsigned(at.byte), first_bits[f] = at.bit, first_groups[f] = unsigned(feature * job.groups);
    }

    for (int column = first; column < columns; column += step, input += Index{step} * kBytes) {
      Vector codes[kFeaturesPerTeam];
      [[maybe_unused]] Group groups[kFeaturesPerTeam];
      QREPACK_UNROLL
      for (int f = 0; f < kFeaturesPerTeam; ++f) {
        if (kIsPacked && next_bytes[f] >= bytes) next_bytes[f] -= bytes, first_bits[f] += job.packing.bits;
        codes[f] = cuda::load<Vector>(job.codes + next_bytes[f]), next_bytes[f] += step;
        if constexpr (kIsPacked)
          groups[f] = group_at(job, first_groups[f] + unsigned(column) / unsigned(job.group_size));
      }
      // With four rows, unrolling makes the compiler load more inputs than fit beside packed codes or as float32.
#if defined(__CUDA_ARCH__)
      constexpr int kUnrolled = Rows == 4 && (kIsPacked || kBytes == 4) ? 1 : kVectorBytes / kInputsPerVector;
#pragma unroll kUnrolled
#endif
      for (int start = 0; start < kVectorBytes; start += kInputsPerVector) {
        float weights[kFeaturesPerTeam][kInputsPerVector];
        QREPACK_UNROLL
        for (int i = 0; i < kFeaturesPerTeam * kInputsPerVector; i += 4) {
          const int f = i / kInputsPerVector, offset = i % kInputsPerVector;
          const Word word = codes[f].words[offset / 4];
          if constexpr (kIsPacked) {
            packed_values(word >> first_bits[f] & mask, groups[f], weights[f] + offset);
          } else {
            numbers_of<Code>(word, weights[f] + offset), nans[f] |= hidden_nans<Code>(word);
          }
        }
        QREPACK_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Index distance = Index{row < last_row ? row : last_row} * columns + start;
          const auto inputs = cuda::load<Run<Word, 4>>(input + distance * kBytes);
          QREPACK_UNROLL
          for (int i = 0; i < kInputsPerVector * kFeaturesPerTeam; ++i) {
            const int f = i % kFeaturesPerTeam, offset = i / kFeaturesPerTeam;
            sums[f][row] = fmaf(weights[f][offset], value_in<T>(inputs, offset), sums[f][row]);
          }
        }
        QREPACK_UNROLL
        for (int f = 0; f < kFeaturesPerTeam; ++f) codes[f] = without_first_words<kInputsPerVector / 4>(codes[f]);
      }
    }
    QREPACK_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i / Rows][i % Rows] *= nans[i / Rows] ? not_a_number() : factor_of<Code>();
  }

  // Moves the later words to the front, because a register cannot be picked by an index that varies.
  template <int Count>
  QREPACK_INLINE static Vector without_first_words(Vector vector) {
    QREPACK_UNROLL
    for (int i = Count; i < 4; ++i) vector.words[i - Count] = vector.words[i];
    return vector;
  }

  // A code under 128 in the third byte of the float 128 adds itself to it, and the shift takes the 128 away again.
  // That would cost a float32 shift its lowest bits, and all the values of a group would share the error.
  QREPACK_INLINE static void packed_values(Word codes, Group group, float* values) {
    const float offset = fmaf(group.scale, -128, -group.shift);
    QREPACK_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float lifted = bit_cast<float>(pick_bytes(codes, 0x43000000, 0x7044 + (i << 8)));
      values[i] = std::is_same_v<T, Float32> ? fmaf(group.scale, lifted - 128, -group.shift)
                                             : fmaf(group.scale, lifted, offset);
    }
  }

  // One output, with the scale applied to each code. See Note [Huge inputs].
  QREPACK_INLINE static float sum_of_scaled_bytes(const Job& job, Index feature, Index row, float scale) {
    float sum = 0;
    visit_code_type(job.packing.type, [&](auto type) {
      using Code = decltype(type);
#if defined(__CUDA_ARCH__)
#pragma unroll 1
#endif
      for (int column = 0; column < job.shape.k && sum == sum; ++column) {
        const float weight = number_of<Code>(job.codes[feature * job.shape.k + column]) * scale;
        sum = fmaf(weight, element(job.input, row * job.shape.k + column), sum);
      }
    });
    return sum;
  }

  template <class Code>
  QREPACK_INLINE static float number_of(Word code) {
    float numbers[4];
    numbers_of<Code>(code, numbers);
    return hidden_nans<Code>(code) ? not_a_number() : numbers[0] * factor_of<Code>();
  }

  template <class Code>
  QREPACK_INLINE static void sum_singly(const Job& job, Team team, int member, Sums& sums) {
    static_assert(Rows == 1);
    for (int column = member; column < job.shape.k; column += 1 << job.log2_of_team) {
      const float value = element(job.input, team.first_row * job.shape.k + column);
      QREPACK_UNROLL
      for (int f = 0; f < kFeaturesPerTeam; ++f) {
        const Index feature = feature_of(job, team, f);
        const Position at = locate(job, feature, column);
        const Word code = job.codes[at.byte] >> at.bit & ((1u << job.packing.bits) - 1);
        float weight = number_of<Code>(code);
        if constexpr (std::is_same_v<Code, Unsigned>) {
          const Group group = group_at(job, feature * job.groups + unsigned(column) / unsigned(job.group_size));
          weight = fmaf(group.scale, weight, -group.shift);
        }
        sums[f][0] = fmaf(weight, value, sums[f][0]);
      }
    }
  }
};

}  // namespace qrepack::cuda
