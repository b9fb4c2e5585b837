// Scales and shifts from any layout's order and form to any other's.
//
// They pass through a short run, one group of consecutive rows, where the arithmetic works on whole vectors.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class T>
class ScaleRun {
 public:
  static constexpr Index kRows = ScaleOrder::kShuffledRows;

  explicit ScaleRun(const ScaleJob& job) : job_(job) {}

  QREPACK_INLINE void convert(Index first_row, Index group) {
    first_row_ = first_row, group_ = group, rows_ = lesser(kRows, job_.n - first_row);
    gather(job_.scale, scale_);
    if (job_.shift.data == nullptr) return scatter(scale_, job_.target_scale);
    read_shifts();
    if (job_.target_scale.order.interleaved()) {
      reflect();
      Byte* to = start<Bits>(job_.target_scale);
      for (Index i = 0, rows = rows_; i < rows; ++i) store_element(to, i, scale_[i] | std::uint32_t{shift_[i]} << 16);
    } else {
      if (job_.target_shift.order.form == ShiftForm::kNegated) negate();
      scatter(scale_, job_.target_scale);
      scatter(shift_, job_.target_shift);
    }
  }

 private:
  using Bits = typename T::Bits;

  static QREPACK_INLINE Byte* bytes(Bits* values) { return reinterpret_cast<Byte*>(values); }

  // The run's first element. Also prefetches the run's share of the next kRows rows.
  template <class Element>
  QREPACK_INLINE Byte* start(const ScaleArray& array) const {
    const ScaleOrder& order = array.order;
    const Index next = order.index(first_row_ + kRows, order.row_major() ? group_ * kRows : group_);
    prefetch_range(address_of(array.data) + next * sizeof(Element), kRows * sizeof(Element) << order.interleaved());
    return array.data + order.index(first_row_, group_) * sizeof(Element);
  }

  // Marlin's shuffle of 64 rows is the transpose of an 8 x 8 matrix, and its own inverse.
  static QREPACK_INLINE void transpose(const Byte* from, Byte* to) {
    Bytes rows[8];
    for (int i = 0; i < 8; ++i) rows[i] = Bytes::load_lanes(from + i * kLaneBytes, 0);
    riffle<3, sizeof(Bits)>(rows);
    for (int i = 0; i < 8; ++i) rows[i].store_lanes(to + i * kLaneBytes, 0);
  }

  // Calls visit(row, distance from the run's first element). Each loop has constants for the compiler to work with.
  template <class Visit>
  QREPACK_INLINE void for_each_row(const ScaleOrder& order, Visit visit) const {
    const Index stride = order.row_stride;
    const int rows = int(rows_);
    if (order.shuffle == RowShuffle::kMarlinOneGroup) {
      for (int i = 0; i < kRows; ++i) visit(i, shuffled(RowShuffle::kMarlinOneGroup, i));
    } else if (stride == 1) {
      for (int i = 0; i < rows; ++i) visit(i, i);
    } else if (stride == 2) {
      for (int i = 0; i < rows; ++i) visit(i, 2 * i);
    } else {
      for (int i = 0; i < rows; ++i) visit(i, i * stride);
    }
  }

  template <class Element>
  QREPACK_INLINE void gather(const ScaleArray& array, Element* values) const {
    const Byte* from = start<Element>(array);
    if constexpr (sizeof(Element) == sizeof(Bits)) {
      if (array.order.shuffle == RowShuffle::kMarlinGroups) return transpose(from, bytes(values));
    }
    for_each_row(array.order, [=](int row, Index place) { values[row] = load_element<Element>(from, place); });
  }

  QREPACK_INLINE void scatter(Bits* values, const ScaleArray& array) const {
    Byte* to = start<Bits>(array);
    if (array.order.shuffle == RowShuffle::kMarlinGroups) return transpose(bytes(values), to);
    for_each_row(array.order, [=](int row, Index place) { store_element(to, place, values[row]); });
  }

  // Leaves plain float shifts in shift_.
  QREPACK_INLINE void read_shifts() {
    if (job_.shift.order.form == ShiftForm::kZeroPoint) {
      Byte zero_points[kRows] = {};
      gather(job_.shift, zero_points);
      for (Index i = 0; i < kRows; i += Floats::kSize) {
        (Floats::load<T>(bytes(scale_ + i)) * Floats::from_codes(zero_points + i)).template store<T>(bytes(shift_ + i));
      }
      return;
    }
    gather(job_.shift, shift_);
    if (job_.shift.order.form == ShiftForm::kMid) reflect();
    if (job_.shift.order.form == ShiftForm::kNegated) negate();
  }

  QREPACK_INLINE void negate() {
    for (Bits& shift : shift_) shift ^= kSignBit;
  }

  // 8 * scale - x turns a shift into a mid, and a mid into a shift.
  QREPACK_INLINE void reflect() {
    for (Index i = 0; i < kRows; i += Floats::kSize) {
      const Floats middle = Floats::load<T>(bytes(scale_ + i)) * Floats::all(kMidCode);
      (middle.rounded<T>() - Floats::load<T>(bytes(shift_ + i))).template store<T>(bytes(shift_ + i));
    }
  }

  const ScaleJob job_;
  Index first_row_ = 0, group_ = 0, rows_ = 0;
  Bits scale_[kRows] = {}, shift_[kRows] = {};
};

template <class T>
void convert_runs(const ScaleJob& job, int threads) {
  constexpr Index kRows = ScaleRun<T>::kRows;
  parallel_for(ceil_div(job.n, kRows), job.n * job.groups * 4, threads, [&](Index begin, Index end) {
    ScaleRun<T> run(job);
    for (Index row = begin * kRows; row < end * kRows; row += kRows) {
      for (Index group = 0; group < job.groups; ++group) run.convert(row, group);
    }
  });
}

inline void convert_scale_arrays(const ScaleJob& job, const Launch& launch) {
  const int threads = launch.threads;
  job.type == FloatType::kBFloat16 ? convert_runs<BFloat16>(job, threads) : convert_runs<Float16>(job, threads);
}

}  // namespace qrepack::cpu::QREPACK_ISA
