// The kernel of fit.h, compiled once per instruction set. See Note [Inlining across instruction sets].
//
// Each lane of a vector takes the same group of another row. So all lanes share the columns' importance, no sum crosses
// lanes, and every instruction set gives the same bits.
#include "cpu/fit.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace qrepack::cpu::QREPACK_ISA {

QREPACK_INLINE Floats floats_at(const float* from) {
  return Floats::load<Float32>(reinterpret_cast<const Byte*>(from));
}
QREPACK_INLINE void store_at(float* to, Floats values) { values.store<Float32>(reinterpret_cast<Byte*>(to)); }

// Floats near 1.5 * 2^23 are 1 apart, so the sum rounds. The value must be under 2^22.
QREPACK_INLINE Floats whole(Floats value) { return (value + Floats::all(0x1.8p23f)) - Floats::all(0x1.8p23f); }
QREPACK_INLINE Floats between(Floats value, Floats low, Floats high) { return lesser_of(greater_of(value, low), high); }

// A grid for values without their mean, on which code q stands for scale * q - shift. `gain` is by how much its
// weighted squared error is below the values' weighted variance.
struct Fit {
  Floats scale, shift, gain;
};

struct BestFit {
  QREPACK_INLINE explicit BestFit(const Fit& fit) { keep(fit); }

  QREPACK_INLINE void keep(const Fit& fit) {
    store_at(scale, fit.scale);
    store_at(shift, fit.shift);
    store_at(gain, fit.gain);
  }

  QREPACK_INLINE void offer(const Fit& fit) {
    const BestFit offered(fit);
    for (int lane = 0; lane < Floats::kSize; ++lane) {
      const bool is_better = offered.gain[lane] > gain[lane];
      scale[lane] = is_better ? offered.scale[lane] : scale[lane];
      shift[lane] = is_better ? offered.shift[lane] : shift[lane];
      gain[lane] = is_better ? offered.gain[lane] : gain[lane];
    }
  }

  QREPACK_INLINE Fit get() const { return {floats_at(scale), floats_at(shift), floats_at(gain)}; }

  float scale[Floats::kSize], shift[Floats::kSize], gain[Floats::kSize];
};

// One group of each of Floats::kSize rows.
class GroupFitter {
 public:
  // `values` has the lanes of each column together, and loses their means.
  QREPACK_INLINE GroupFitter(const FitJob& job, float* values, const float* shares)
      : job_(job), values_(values), shares_(shares), top_(Floats::all(float(job.top))), mean_(zero()) {
    for (Index i = 0; i < job.group_size; ++i) mean_ = mean_ + column(i) * Floats::all(shares[i]);
    low_ = high_ = zero();
    for (Index i = 0; i < job.group_size; ++i) {
      const Floats centered = column(i) - mean_;
      store_at(values + i * Floats::kSize, centered);
      low_ = lesser_of(low_, centered);
      high_ = greater_of(high_, centered);
    }
    if (job.offsets == Offsets::kShifts) return;
    // A zero-point is a code, so the range must include zero. A fixed one is in its middle.
    low_ = lesser_of(low_ + mean_, zero());
    high_ = greater_of(high_ + mean_, zero());
    if (job.offsets == Offsets::kMiddle) {
      high_ = greater_of(high_, zero() - low_);
      low_ = zero() - high_;
    }
    low_ = low_ - mean_;
    high_ = high_ - mean_;
  }

  // The scale is NaN unless all values are finite. The shift is for values without their mean.
  QREPACK_INLINE void write(float* scale, float* shift, float* mean) const {
    BestFit best(spanning(1));
    for (Index start = 0; start < job_.start_count; ++start) {
      Fit fit = spanning(job_.starts[start]);
      for (int count = 0; count < job_.steps; ++count) best.offer(fit = step(fit));
    }
    const Fit fit = best.get();
    store_at(scale, fit.scale + mean_ * zero());
    store_at(shift, fit.shift);
    store_at(mean, mean_);
  }

 private:
  static QREPACK_INLINE Floats zero() { return Floats::all(0); }
  static QREPACK_INLINE Floats inverse_of(Floats scale) {
    return Floats::all(1) / greater_of(scale, Floats::all(1e-30f));
  }
  QREPACK_INLINE Floats column(Index i) const { return floats_at(values_ + i * Floats::kSize); }

  QREPACK_INLINE Floats zero_point(Floats scale, Floats shift) const {
    if (job_.offsets == Offsets::kMiddle) return Floats::all(float((job_.top + 1) / 2));
    return whole(between((shift - mean_) * inverse_of(scale), zero(), top_));
  }

  QREPACK_INLINE Fit spanning(float share) const {
    const Floats low = low_ + (high_ - low_) * Floats::all((1 - share) / 2);
    const Floats scale = (high_ - low_) * Floats::all(share) / top_;
    const Floats shift = zero() - low;
    const Floats no_gain = Floats::all(-3e38f);
    return {scale, job_.offsets == Offsets::kShifts ? shift : zero_point(scale, shift) * scale + mean_, no_gain};
  }

  // Takes the nearest codes, and fits a grid to them.
  QREPACK_INLINE Fit step(const Fit& fit) const {
    // Codes that are counted from the one nearest the mean have small sums, which lose no precision when subtracted.
    const Floats inverse = inverse_of(fit.scale), position = fit.shift * inverse;
    const Floats middle = whole(between(position, zero(), top_));
    const Floats rest = position - middle, lowest = zero() - middle, highest = top_ - middle;
    Floats sum = zero(), squares = zero(), covariance = zero();
    for (Index i = 0; i < job_.group_size; ++i) {
      const Floats value = column(i), code = whole(between(value * inverse + rest, lowest, highest));
      const Floats weighted = code * Floats::all(shares_[i]);
      sum = sum + weighted;
      squares = squares + weighted * code;
      covariance = covariance + weighted * value;
    }
    // Where all codes are equal, this keeps the scale as it was.
    const Floats inertia = Floats::all(1e-7f);
    const Floats variance = greater_of(squares - sum * sum, zero()) + inertia, mean_code = sum + middle;
    covariance = covariance + inertia * fit.scale;
    const Floats scale = between(covariance / variance, zero(), high_ - low_);  // Rounding may leave any quotient.
    if (job_.offsets == Offsets::kShifts) return {scale, scale * mean_code, scale * covariance};
    const Floats point = zero_point(scale, scale * mean_code), distance = mean_code - point;
    const Floats product = covariance + distance * mean_;
    const Floats tied_scale = greater_of(product / (variance + distance * distance), zero());
    return {tied_scale, point * tied_scale + mean_, tied_scale * product - mean_ * mean_};
  }

  const FitJob& job_;
  const float *values_, *shares_;
  Floats top_, mean_, low_, high_;
};

template <class T>
void fit_block(const FitJob& job, Index first_row, Index group) {
  const Index size = job.group_size, groups = job.shape.k / size;
  const Index lanes = lesser(Floats::kSize, job.shape.n - first_row);
  alignas(kCacheLine) float values[kMaxFittedGroup * Floats::kSize];
  for (Index lane = 0; lane < Floats::kSize; ++lane) {
    const Index first = (first_row + lesser(lane, lanes - 1)) * job.shape.k + group * size;
    for (Index i = 0; i < size; ++i)
      values[i * Floats::kSize + lane] = T::widen(load_element<typename T::Bits>(job.source, first + i));
  }
  float results[3][Floats::kSize];
  GroupFitter(job, values, job.shares + group * size).write(results[0], results[1], results[2]);
  for (Index part = 0; part < 3; ++part) {
    for (Index lane = 0; lane < lanes; ++lane)
      job.target[(part * job.shape.n + first_row + lane) * groups + group] = results[part][lane];
  }
}

void fit_grids(const FitJob& job, int threads) {
  constexpr Index kWorkPerValue = 16;  // A value takes as long as moving this many bytes.
  const Index groups = job.shape.k / job.group_size, blocks = ceil_div(job.shape.n, Floats::kSize) * groups;
  visit_float_type(job.type, [&](auto type) {
    parallel_for(blocks, job.shape.n * job.shape.k * kWorkPerValue, threads, [&](Index begin, Index end) {
      for (Index block = begin; block < end; ++block)
        fit_block<decltype(type)>(job, block / groups * Floats::kSize, block % groups);
    });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
