// Floats to scales and plain codes. See Note [Quantizing] and Note [Phases].
//
// A team of up to 32 threads takes one row of bytes, and so up to four rows of floats, each of which is a group. Its
// threads share the extremes of their own columns, and then read those columns again, from the cache, for the codes.
#pragma once

#include <math.h>

#include "cuda/device.h"
#include "jobs.h"

namespace qrepack::cuda {

template <class T>
struct QuantizeKernel {
  using Job = QuantizeJob;
  using Bits = typename T::Bits;
  static constexpr int kMaxParts = 4;

  struct Shared {
    Bits low[kMaxParts][kThreads], high[kMaxParts][kThreads];
  };

  static Index blocks(const Job& job) { return ceil_div(byte_rows(job), kThreads >> log2_of_team(job)); }

  QREPACK_INLINE static void load(const Job& job, unsigned block, int thread, Shared& shared) {
    const Place at = place(job, block, thread);
    for (int part = 0; part < at.parts; ++part) {
      const Extremes<Bits> own = job.shape.k % kRun == 0 ? scan<kRun>(job, at, part) : scan<1>(job, at, part);
      shared.low[part][thread] = own.low(), shared.high[part][thread] = own.high();
    }
  }

  QREPACK_INLINE static void store(const Job& job, unsigned block, int thread, const Shared& shared) {
    const Place at = place(job, block, thread);
    if (at.parts == 0) return;
    Group groups[kMaxParts] = {};
    QREPACK_UNROLL
    for (int part = 0; part < kMaxParts; ++part) {
      if (part >= at.parts) continue;
      Extremes<Bits> all;
      for (int member = thread - at.member; member < thread - at.member + at.team; ++member) {
        all.add(shared.low[part][member]);
        all.add(shared.high[part][member]);
      }
      const Bits scale = scale_of(job, widen<T>(all.low()), widen<T>(all.high())), shift = all.low() ^ all.kSign;
      groups[part] = {widen<T>(scale), widen<T>(shift)};
      if (at.member > 0) continue;
      cuda::store(job.scale + row_of(job, at, part) * kBytes, scale);
      if (job.shift != nullptr) cuda::store(job.shift + row_of(job, at, part) * kBytes, shift);
    }
    visit_code_type(job.codes, [&](auto code) {
      using Code = decltype(code);
      job.shape.k % kRun == 0 ? write<Code, kRun>(job, at, groups) : write<Code, 1>(job, at, groups);
    });
  }

 private:
  static constexpr int kBytes = sizeof(Bits);
  // A thread takes this many values at once, if the rows are aligned for it.
  static constexpr int kRun = kVectorBytes / kBytes;

  template <class Element, int Count>
  struct alignas(sizeof(Element) * Count) Run {
    Element elements[Count];
  };

  struct Group {
    float scale, shift;
  };

  struct Place {
    Index byte_row;
    int parts;  // How many rows of floats it holds.
    int team, member;
  };

  QREPACK_INLINE static Index byte_rows(const Job& job) { return Plain{job.shape, job.bits}.byte_rows(); }

  // The largest team in which every thread has two runs of a row, or else one thread.
  QREPACK_INLINE static int log2_of_team(const Job& job) {
    int exponent = 0;
    while (exponent < 5 && (4 * kRun << exponent) <= job.shape.k) ++exponent;
    return exponent;
  }

  QREPACK_INLINE static Place place(const Job& job, unsigned block, int thread) {
    const int exponent = log2_of_team(job), team = 1 << exponent;
    Place at = {(Index{block} * kThreads + thread) >> exponent, 0, team, thread & (team - 1)};
    while (at.byte_row < byte_rows(job) && row_of(job, at, at.parts) < job.shape.n) ++at.parts;
    return at;
  }

  QREPACK_INLINE static Index row_of(const Job& job, Place at, int part) { return at.byte_row + part * byte_rows(job); }

  template <int Count>
  QREPACK_INLINE static Run<Bits, Count> read(const Job& job, Place at, int part, Index column) {
    return cuda::load<Run<Bits, Count>>(job.source + (row_of(job, at, part) * job.shape.k + column) * kBytes);
  }

  template <int Count>
  QREPACK_INLINE static Extremes<Bits> scan(const Job& job, Place at, int part) {
    Extremes<Bits> extremes;
    // Two loads are issued before either is used. At the row's end the second repeats the first.
    for (Index step = at.team * Count, column = at.member * Count; column < job.shape.k; column += 2 * step) {
      const auto first = read<Count>(job, at, part, column);
      const auto second = read<Count>(job, at, part, column + step < job.shape.k ? column + step : column);
      QREPACK_UNROLL
      for (int i = 0; i < Count; ++i) extremes.add(first.elements[i]), extremes.add(second.elements[i]);
    }
    return extremes;
  }

  QREPACK_INLINE static Bits scale_of(const Job& job, float low, float high) {
    const float span = job.shift != nullptr ? rounded<T>(high - low) : fmaxf(fabsf(low), fabsf(high));
    const float nan_unless_finite = (low - low) + (high - high);
    // On a GPU, torch divides a tensor by a number by multiplying with its reciprocal.
    return narrow<T>(span * (1 / code_range(job.codes, job.bits).top) + nan_unless_finite);
  }

  template <class Code, int Count>
  QREPACK_INLINE static void write(const Job& job, Place at, const Group (&groups)[kMaxParts]) {
    constexpr bool kIsUnsigned = std::is_same_v<Code, Unsigned>;
    const CodeRange range = code_range(job.codes, job.bits);
    for (Index column = at.member * Count; column < job.shape.k; column += at.team * Count) {
      Run<Byte, Count> codes = {};
      QREPACK_UNROLL
      for (int part = 0; part < (kIsUnsigned ? kMaxParts : 1); ++part) {
        if (part >= at.parts) continue;
        const auto values = read<Count>(job, at, part, column);
        QREPACK_UNROLL
        for (int i = 0; i < Count; ++i) {
          const float value = widen<T>(values.elements[i]);
          const float quotient = (kIsUnsigned ? rounded<T>(value + groups[part].shift) : value) / groups[part].scale;
          const float clamped = quotient != quotient ? 0 : fmaxf(fminf(rounded<T>(quotient), range.top), range.bottom);
          codes.elements[i] |= Byte(nearest_code<Code>(clamped) << part * job.bits);
        }
      }
      cuda::store(job.target + at.byte_row * job.shape.k + column, codes);
    }
  }

  template <class Code>
  QREPACK_INLINE static Byte nearest_code(float quotient) {
    if constexpr (std::is_same_v<Code, Unsigned> || std::is_same_v<Code, Int8>) {
      return Byte(nearest_integer(quotient));
    } else {  // See Note [Rounding to float8].
      constexpr int kDropped = 23 - Code::kMantissaBits;
      const std::int32_t bits = bit_cast<std::int32_t>(quotient), exponent = bits & 0x7F800000;
      const std::int32_t power = exponent > Code::kLeastNormal ? exponent : Code::kLeastNormal;
      const std::int32_t base = power + (kDropped << 23);
      const std::int32_t steps = bit_cast<std::int32_t>(fabsf(quotient) + bit_cast<float>(base)) - base;
      const std::int32_t code = steps + ((power - Code::kLeastNormal) >> kDropped);
      return Byte(bits < 0 && (Code::kHasNegativeZero || code > 0) ? code | 0x80 : code);
    }
  }
};

}  // namespace qrepack::cuda
