// The operands of the integer matmuls: the input as int16, and the weight's scales and shifts for each run of it.
//
// Note [Integer matmuls]
// One instruction multiplies twice as many int16s as floats, and an integer code needs no conversion. So a row of the
// input is cut into runs. Each run gets a unit, the least power of two in which its inputs fit into int16. The products
// of a run are summed exactly, in int32, and the runs are summed in float32:
//
//     output = sum over the runs of (scale * unit * sum(code * short) - shift * unit * sum(short))
//
// A bfloat16 has 8 significant bits and a float16 has 11, so only an input under 1/128 or 1/16 of its run's largest is
// rounded at all. That matters if a few outliers dwarf the rest, since a weight may ignore the outliers. A row is
// therefore "spoiled" if the rounding error is not far below its ordinary inputs. So is one that is huge or not finite.
// Spoiled rows go to the float kernel.
#pragma once

#include <math.h>

#include "cpu/matmul/sides.h"
#include "cpu/parallel.h"

namespace qrepack::cpu::QREPACK_ISA {

// How a row is cut. A run is a group, or a part of the only group.
struct Runs {
  static constexpr Index kStep = 32;      // The kernels take this many columns at a time.
  static constexpr Index kLongest = 256;  // So many products of a byte and an int16 fit into int32.
  static constexpr Index kUngrouped = 128;

  static bool suit(const MatmulJob& job) {
    return job.groups == 1 || (job.group_size % kStep == 0 && job.group_size <= kLongest);
  }

  explicit Runs(const MatmulJob& job)
      : length(job.groups == 1 ? kUngrouped : job.group_size),
        count(ceil_div(job.shape.k, length)),
        stride(round_up(count, Floats::kSize)),
        columns(round_up(job.shape.k, kStep)) {}

  QREPACK_INLINE Index length_of(Index run) const { return lesser(length, columns - run * length); }

  Index length, count;
  Index stride;   // The count, in whole vectors.
  Index columns;  // The input is padded with zeros to this many, so whatever bytes follow a row of codes add nothing.
};

template <class Visitor>
QREPACK_INLINE void visit_short_float_type(FloatType type, Visitor&& visitor) {
  type == FloatType::kBFloat16 ? visitor(BFloat16{}) : visitor(Float16{});
}

// Finds the unit of each run of the input, and sorts out the spoiled rows.
class MeasuredInput {
 public:
  MeasuredInput(const MatmulJob& job, int threads)
      : runs(job), job_(job), units_(job.rows * runs.stride), rows_(2 * job.rows) {
    Index* const is_spoiled = rows_.at(job.rows);
    parallel_for(job.rows, 2 * job.rows * job.shape.k, threads, [&](Index begin, Index end) {
      visit_short_float_type(job.type, [&](auto type) {
        for (Index row = begin; row < end; ++row) is_spoiled[row] = !measure<decltype(type)>(row);
      });
    });
    for (Index row = 0; row < job.rows; ++row) {
      *rows_.at(is_spoiled[row] ? job.rows - ++spoiled_count : sound_count++) = row;
    }
  }

  QREPACK_INLINE Index sound_row(Index index) const { return *rows_.at(index); }
  QREPACK_INLINE Index spoiled_row(Index index) const { return *rows_.at(sound_count + index); }
  QREPACK_INLINE const float* units_of(Index row) const { return units_.at(row * runs.stride); }

  // Writes runs.columns shorts, and runs.stride sums: for each run, minus the sum of its rounded inputs.
  void shorten(Index row, Short* shorts, float* negated_sums) const {
    visit_short_float_type(job_.type, [&](auto type) { shorten_as<decltype(type)>(row, shorts, negated_sums); });
  }

  const Runs runs;
  Index sound_count = 0, spoiled_count = 0;

 private:
  // At least one in this many of a row's nonzero inputs must be far above the rounding error. In a row with few
  // inputs, a lone outlier would be such a share, so there must also be several, unless they are all of them.
  static constexpr Index kOrdinaryShare = 8, kFewestOrdinary = 4;
  // This keeps a unit times a scale clear of underflow. A row of smaller inputs counts as spoiled.
  static constexpr float kLeastUnit = 0x1p-64f;

  // How far "far above" is: the error then stays about as small as the rounding of the output.
  template <class T>
  static constexpr double kMargin = std::is_same_v<T, BFloat16> ? 0x1p10 : 0x1p12;

  // The bits of a float without its sign are in the order of the magnitudes, with NaN above infinity.
  static QREPACK_INLINE Short magnitude_at(const Byte* inputs, Index index) {
    return Short(load_element<Short>(inputs, index) & 0x7FFF);
  }

  // Returns false for a spoiled row.
  template <class T>
  bool measure(Index row) const {
    const Index k = job_.shape.k;
    const Byte* const inputs = job_.input + 2 * row * k;
    float* const units = units_.at(row * runs.stride);
    double squared_units = 0;
    Index nonzero_runs = 0;
    for (Index run = 0; run < runs.count; ++run) {
      Short top = 0;
      for (Index i = run * runs.length, end = lesser(i + runs.length, k); i < end; ++i) {
        top = magnitude_at(inputs, i) > top ? magnitude_at(inputs, i) : top;
      }
      const float largest = T::widen(typename T::Bits(top));
      if (!(largest <= kHuge)) return false;
      const float unit = bit_cast<float>(bit_cast<std::uint32_t>(largest) & 0x7F800000) * 0x1p-14f;
      units[run] = unit > kLeastUnit ? unit : kLeastUnit;
      if (top > 0) squared_units += double{units[run]} * units[run], ++nonzero_runs;
    }
    for (Index run = runs.count; run < runs.stride; ++run) units[run] = 0;
    if (nonzero_runs == 0) return true;

    const double error = sqrt(squared_units / double(12 * nonzero_runs));  // Of a uniform rounding.
    const auto far_above = Short(T::narrow(float(error * kMargin<T>)));
    Index nonzero = 0, ordinary = 0;
    constexpr Index kCountable = 1 << 14;  // Counters of 16 bits vectorise best.
    for (Index first = 0; first < k; first += kCountable) {
      Short more_nonzero = 0, more_ordinary = 0;
      for (Index i = first, end = lesser(first + kCountable, k); i < end; ++i) {
        more_nonzero += magnitude_at(inputs, i) > 0;
        more_ordinary += magnitude_at(inputs, i) > far_above;
      }
      nonzero += more_nonzero, ordinary += more_ordinary;
    }
    return ordinary * kOrdinaryShare >= nonzero && ordinary >= lesser(nonzero, kFewestOrdinary);
  }

  template <class T>
  void shorten_as(Index row, Short* shorts, float* negated_sums) const {
    const Index k = job_.shape.k;
    for (Index run = 0; run < runs.count; ++run) {
      const Index first = run * runs.length, length = runs.length_of(run);
      const Byte* inputs = job_.input + 2 * (row * k + first);
      Byte padded[2 * Runs::kLongest];
      if (first + length > k) {
        std::memset(padded, 0, sizeof padded);
        inputs = static_cast<Byte*>(std::memcpy(padded, inputs, 2 * (k - first)));
      }
      const float unit = units_of(row)[run];
      const Floats per_unit = Floats::all(1 / unit);
      Words sum = Words::all(0);
      for (Index i = 0; i < length; i += Floats::kSize) {
        const Words rounded = Words::nearest(Floats::load<T>(inputs + 2 * i) * per_unit);
        store_shorts(rounded, shorts + first + i);
        sum = sum + rounded;
      }
      negated_sums[run] = -unit * sum_of(converted(sum));
    }
    for (Index run = runs.count; run < runs.stride; ++run) negated_sums[run] = 0;
  }

  const MatmulJob& job_;
  const Scratch<float> units_;
  const Scratch<Index> rows_;  // The sound rows, the spoiled ones, and then whether each row is spoiled.
};

// Widens the values of some features, each to whole vectors with zeros after them. The array has `total` values.
template <class T>
void widen_padded(const Byte* array, Index total, Index groups, Rows features, float* to) {
  static constexpr float kLanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Index rest = groups % Floats::kSize, whole = groups - rest;
  const Words is_inside = Words::bits_of(load_floats(kLanes) - Floats::all(float(rest))).shifted_right<31>();
  for (Index first = features.first * groups, end = first + features.count * groups; first < end; first += groups) {
    for (Index i = first; i < first + whole; i += Floats::kSize, to += Floats::kSize) {
      store_floats(Floats::load<T>(array + 2 * i), to);
    }
    if (rest == 0) continue;
    const Byte* last = array + 2 * (first + whole);
    Byte padded[2 * Floats::kSize];
    if (first + whole + Floats::kSize > total) {
      for (Index i = 0; i < 2 * Floats::kSize; ++i) padded[i] = i < 2 * rest ? last[i] : 0;
      last = padded;
    }
    store_floats((Words::bits_of(Floats::load<T>(last)) & is_inside).as_floats(), to);
    to += Floats::kSize;
  }
}

// Writes runs.stride scales for each of some features, and for packed codes as many shifts.
inline void widen_sides(const MatmulJob& job, Runs runs, Rows features, float* scales, float* shifts) {
  const Index groups = job.groups, first = features.first * groups, count = features.count * groups;
  const Index shift_bytes = job.packing.bits == 8 ? 0 : job.zero_points ? 1 : 2;
  prefetch_range(address_of(job.scale) + 2 * (first + count), 2 * count);
  prefetch_range(address_of(job.shift) + shift_bytes * (first + count), shift_bytes * count);
  visit_short_float_type(job.type, [&](auto type) {
    using T = decltype(type);
    const auto widen = [=, total = job.shape.n * groups](const Byte* array, float* to) {
      if (groups > 1) return widen_padded<T>(array, total, groups, features, to);
      for (Index group = first; group < first + count; ++group, to += runs.stride) {
        const Floats only = Floats::all(T::widen(load_element<typename T::Bits>(array, group)));
        for (Index run = 0; run < runs.stride; run += Floats::kSize) store_floats(only, to + run);
      }
    };
    widen(job.scale, scales);
    if (shift_bytes == 2) widen(job.shift, shifts);
  });
  for (Index f = 0; shift_bytes == 1 && f < features.count; ++f, scales += runs.stride, shifts += runs.stride) {
    const Byte* const zero_points = job.shift + first + f * groups;
    for (Index run = 0; run < groups; ++run) shifts[run] = scales[run] * float(zero_points[run]);
    for (Index run = groups; run < runs.stride; ++run) shifts[run] = scales[run] * float(zero_points[0]);
  }
}

// The features that one part of the bytes holds in some rows of bytes. The last part may hold fewer, or none.
QREPACK_INLINE Rows features_in(const MatmulJob& job, Rows byte_rows, int part) {
  const Index first = lesser(part * job.features_per_part() + byte_rows.first, job.shape.n);
  return {first, lesser(byte_rows.count, job.shape.n - first)};
}

// Rounds the totals of some features, with their bias, into one row of the target.
inline void store_outputs(const MatmulJob& job, Index row, Rows features, const float* totals) {
  visit_short_float_type(job.type, [&](auto type) {
    using T = decltype(type);
    Byte* const to = job.target + 2 * (row * job.shape.n + features.first);
    const Byte* const bias = job.bias ? job.bias + 2 * features.first : nullptr;
    Index i = 0;
    for (; i + Floats::kSize <= features.count; i += Floats::kSize) {
      const Floats sums = load_floats(totals + i);
      (bias ? sums + Floats::load<T>(bias + 2 * i) : sums).template store<T>(to + 2 * i);
    }
    for (; i < features.count; ++i) {
      store_element(to, i, T::narrow(bias ? totals[i] + T::widen(load_element<typename T::Bits>(bias, i)) : totals[i]));
    }
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
