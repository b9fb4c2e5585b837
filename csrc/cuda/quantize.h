// Floats to scales and plain codes. See Note [Quantizing] and Note [Phases].
//
// A team of up to 32 threads takes one row of bytes, and so up to four rows of floats, each of which is a group. Its
// threads share the extremes of their own columns, and then read those columns again, from the cache, for the codes.
#pragma once

#include <math.h>

#include "cuda/division.h"
#include "jobs.h"

namespace qrepack::cuda {

template <class T>
struct QuantizeKernel {
  using Job = QuantizeJob;
  using Bits = typename T::Bits;
  static constexpr int kBlocksPerMultiprocessor = kTightBlocks;
  static constexpr int kMaxParts = 4;

  struct Shared {
    Bits low[kMaxParts][kThreads], high[kMaxParts][kThreads];
  };

  static Index blocks(const Job& job) { return ceil_div(byte_rows(job), kThreads >> log2_of_team(job)); }

  QREPACK_INLINE static void load(const Job& job, unsigned block, int thread, Shared& shared) {
    const Place at = place(job, block, thread);
    for (int part = 0; part < at.parts; ++part) {
      const Extremes<Bits> own = job.shape.k % kRun == 0 ? scan_runs(job, at, part) : scan_singly(job, at, part);
      shared.low[part][thread] = own.low(), shared.high[part][thread] = own.high();
    }
  }

  QREPACK_INLINE static void store(const Job& job, unsigned block, int thread, const Shared& shared) {
    const Place at = place(job, block, thread);
    if (at.parts == 0) return;
    Group groups[kMaxParts] = {};
    bool is_quick = job.shape.k % kRun == 0;
    QREPACK_UNROLL
    for (int part = 0; part < kMaxParts; ++part) {
      if (part >= at.parts) continue;
      Extremes<Bits> all;
      for (int member = thread - at.member; member < thread - at.member + at.team; ++member) {
        all.add(shared.low[part][member]);
        all.add(shared.high[part][member]);
      }
      const Bits scale = scale_of(job, widen<T>(all.low()), widen<T>(all.high())), shift = all.low() ^ all.kSign;
      groups[part] = {widen<T>(scale), 1 / widen<T>(scale), widen<T>(shift)};
      is_quick &= is_ordinary(groups[part].scale);
      if (at.member > 0) continue;
      cuda::store(job.scale + row_of(job, at, part) * kBytes, scale);
      if (job.shift != nullptr) cuda::store(job.shift + row_of(job, at, part) * kBytes, shift);
    }
    visit_code_type(job.codes, [&](auto code) {
      using Code = decltype(code);
      is_quick ? write_runs<Code>(job, at, groups) : write_singly<Code>(job, at, groups);
    });
  }

 private:
  static constexpr int kBytes = sizeof(Bits);
  // A thread takes this many values at once, if the rows are aligned for it.
  static constexpr int kRun = kVectorBytes / kBytes;

  static constexpr int kRunsInFlight = 4;
  using Values = Run<Word, kVectorBytes / sizeof(Word)>;

  struct Group {
    float scale, reciprocal, shift;
  };

  struct Place {
    Index byte_row;
    int parts;  // How many rows of floats it holds.
    int team, member;
  };

  QREPACK_INLINE static Index byte_rows(const Job& job) { return Plain{job.shape, job.bits}.byte_rows(); }

  // The largest team in which every thread has kRunsInFlight runs of a row, or else one thread.
  QREPACK_INLINE static int log2_of_team(const Job& job) {
    int exponent = 0;
    while (exponent < 5 && (2 * kRunsInFlight * kRun << exponent) <= job.shape.k) ++exponent;
    return exponent;
  }

  QREPACK_INLINE static Place place(const Job& job, unsigned block, int thread) {
    const int exponent = log2_of_team(job), team = 1 << exponent;
    Place at = {(Index{block} * kThreads + thread) >> exponent, 0, team, thread & (team - 1)};
    while (at.byte_row < byte_rows(job) && row_of(job, at, at.parts) < job.shape.n) ++at.parts;
    return at;
  }

  QREPACK_INLINE static Index row_of(const Job& job, Place at, int part) { return at.byte_row + part * byte_rows(job); }

  QREPACK_INLINE static const Byte* values_of(const Job& job, Place at, int part) {
    return job.source + row_of(job, at, part) * job.shape.k * kBytes;
  }

  QREPACK_INLINE static Extremes<Bits> scan_singly(const Job& job, Place at, int part) {
    Extremes<Bits> extremes;
    for (Index column = at.member; column < job.shape.k; column += at.team) {
      extremes.add(cuda::load<Bits>(values_of(job, at, part) + column * kBytes));
    }
    return extremes;
  }

  // The comparisons take whole words, each of which holds one float32 or two 16-bit floats.
  QREPACK_INLINE static Extremes<Bits> scan_runs(const Job& job, Place at, int part) {
    constexpr Word kSigns = kBytes == 2 ? 0x80008000 : 0x80000000;
    const Byte* const row = values_of(job, at, part);
    Word least = ~Word{0}, greatest = 0, greatest_flipped = 0;
    for (Index step = at.team * kRun, column = at.member * kRun; column < job.shape.k; column += kRunsInFlight * step) {
      // All the loads are issued before one is used. Those past the row's end repeat the first.
      Values runs[kRunsInFlight];
      QREPACK_UNROLL
      for (int i = 0; i < kRunsInFlight; ++i) {
        runs[i] = cuda::load<Values>(row + (column + i * step < job.shape.k ? column + i * step : column) * kBytes);
      }
      QREPACK_UNROLL
      for (int i = 0; i < 4 * kRunsInFlight; ++i) {
        const Word word = runs[i / 4].elements[i % 4];
        least = lesser_elements<Bits>(least, word), greatest = greater_elements<Bits>(greatest, word);
        greatest_flipped = greater_elements<Bits>(greatest_flipped, word ^ kSigns);
      }
    }
    Extremes<Bits> extremes = {Bits(least), Bits(greatest), Bits(greatest_flipped)};
    if constexpr (kBytes == 2) extremes.add({Bits(least >> 16), Bits(greatest >> 16), Bits(greatest_flipped >> 16)});
    return extremes;
  }

  QREPACK_INLINE static Bits scale_of(const Job& job, float low, float high) {
    const float span = job.shift != nullptr ? rounded<T>(high - low) : fmaxf(fabsf(low), fabsf(high));
    const float nan_unless_finite = (low - low) + (high - high);
    // On a GPU, torch divides a tensor by a number by multiplying with its reciprocal.
    return narrow<T>(span * (1 / code_range(job.codes, job.bits).top) + nan_unless_finite);
  }

  // Takes any row and any scale.
  template <class Code>
  QREPACK_INLINE static void write_singly(const Job& job, Place at, const Group (&groups)[kMaxParts]) {
    constexpr bool kIsUnsigned = std::is_same_v<Code, Unsigned>;
    const CodeRange range = code_range(job.codes, job.bits);
    for (Index column = at.member; column < job.shape.k; column += at.team) {
      Byte codes = 0;
      QREPACK_UNROLL
      for (int part = 0; part < (kIsUnsigned ? kMaxParts : 1); ++part) {
        if (part >= at.parts) continue;
        const float value = widen<T>(cuda::load<Bits>(values_of(job, at, part) + column * kBytes));
        const float quotient = (kIsUnsigned ? rounded<T>(value + groups[part].shift) : value) / groups[part].scale;
        const float clamped = quotient != quotient ? 0 : fmaxf(fminf(rounded<T>(quotient), range.top), range.bottom);
        codes |= Byte(nearest_code<Code>(clamped) << part * job.bits);
      }
      job.target[at.byte_row * job.shape.k + column] = codes;
    }
  }

  // Takes rows of whole runs, whose scales are ordinary.
  template <class Code>
  QREPACK_INLINE static void write_runs(const Job& job, Place at, const Group (&groups)[kMaxParts]) {
    constexpr bool kIsUnsigned = std::is_same_v<Code, Unsigned>;
    const CodeRange range = code_range(job.codes, job.bits);
    for (Index column = at.member * kRun; column < job.shape.k; column += at.team * kRun) {
      Run<Word, kRun / 4> codes = {};
      QREPACK_UNROLL
      for (int part = 0; part < (kIsUnsigned ? kMaxParts : 1); ++part) {
        if (part >= at.parts) continue;
        const Group group = groups[part];
        const auto run = cuda::load<Values>(values_of(job, at, part) + column * kBytes);
        float values[kRun];
        QREPACK_UNROLL
        for (int i = 0; i < kRun; ++i)
          values[i] = kIsUnsigned ? value_in<T>(run, i) + group.shift : value_in<T>(run, i);
        if constexpr (kIsUnsigned) round_all<T>(values);
        QREPACK_UNROLL
        for (int i = 0; i < kRun; ++i) values[i] = quick_quotient<T>(values[i], group.scale, group.reciprocal);
        round_all<T>(values);
        QREPACK_UNROLL
        for (int w = 0; w < kRun / 4; ++w) {
          Word four[4];
          QREPACK_UNROLL
          for (int i = 0; i < 4; ++i) {
            const float capped = fminf(values[4 * w + i], range.top);
            four[i] = nearest_code<Code>(kIsUnsigned ? capped : fmaxf(capped, range.bottom));
          }
          const Word low = pick_bytes(four[0], four[1], 0x40), high = pick_bytes(four[2], four[3], 0x40);
          codes.elements[w] |= pick_bytes(low, high, 0x5410) << part * job.bits;
        }
      }
      cuda::store(job.target + at.byte_row * job.shape.k + column, codes);
    }
  }

  // The code is the result's lowest byte.
  template <class Code>
  QREPACK_INLINE static Word nearest_code(float quotient) {
    if constexpr (std::is_same_v<Code, Unsigned> || std::is_same_v<Code, Int8>) {
      return bit_cast<Word>(quotient + 0x1.8p23f);  // Floats near this one are 1 apart, so the sum rounds.
    } else {                                        // See Note [Rounding to float8].
      constexpr int kDropped = 23 - Code::kMantissaBits;
      const std::int32_t bits = bit_cast<std::int32_t>(quotient), exponent = bits & 0x7F800000;
      const std::int32_t power = exponent > Code::kLeastNormal ? exponent : Code::kLeastNormal;
      const std::int32_t base = power + (kDropped << 23);
      const std::int32_t steps = bit_cast<std::int32_t>(fabsf(quotient) + bit_cast<float>(base)) - base;
      const std::int32_t code = steps + ((power - Code::kLeastNormal) >> kDropped);
      return Code::kHasNegativeZero || code > 0 ? code | (bits >> 24 & 0x80) : code;
    }
  }
};

}  // namespace qrepack::cuda
