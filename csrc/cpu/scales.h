// Scales and shifts from any layout's order and form to any other's.
//
// They pass through a patch of a few groups. Each group's run of consecutive rows is contiguous there, so the
// arithmetic works on whole vectors.
#pragma once

#include "cpu/moves.h"
#include "cpu/parallel.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class T>
class ScalePatch {
 public:
  static constexpr Index kRows = ScaleOrder::kShuffledRows, kGroups = 8;

  explicit ScalePatch(const ScaleJob& job) : job_(job) {}

  void convert(Index first_row, Index first_group) {
    first_row_ = first_row, rows_ = lesser(kRows, job_.n - first_row);
    first_group_ = first_group, groups_ = lesser(kGroups, job_.groups - first_group);
    gather(job_.scale, scales_);
    if (job_.shift.data == nullptr) return scatter(scales_, job_.target_scale);
    read_shifts();
    if (job_.target_scale.order.interleaved()) {
      reflect();
      for (Index g = 0; g < groups_; ++g) {
        Byte* to = start<Bits>(job_.target_scale, g);
        const Bits *scale = scales_ + g * kRows, *shift = shifts_ + g * kRows;
        for (Index i = 0, rows = rows_; i < rows; ++i) store_element(to, i, scale[i] | std::uint32_t{shift[i]} << 16);
      }
    } else {
      if (job_.target_shift.order.form == ShiftForm::kNegated) negate();
      scatter(scales_, job_.target_scale);
      scatter(shifts_, job_.target_shift);
    }
  }

 private:
  using Bits = typename T::Bits;
  static constexpr Index kBytes = sizeof(Bits), kLanes = Bytes::kSize / kLaneBytes;

  static QREPACK_INLINE Byte* bytes(Bits* values) { return reinterpret_cast<Byte*>(values); }

  // The first element of one of the patch's groups. Also prefetches that group's share of the next kRows rows.
  template <class Element>
  QREPACK_INLINE Byte* start(const ScaleArray& array, Index g) const {
    const ScaleOrder& order = array.order;
    const Index group = first_group_ + g,
                next = order.index(first_row_ + kRows, order.row_major() ? group * kRows : group);
    prefetch_range(address_of(array.data) + next * sizeof(Element), kRows * sizeof(Element) << order.interleaved());
    return array.data + order.index(first_row_, group) * sizeof(Element);
  }

  // Transposes an 8 x 8 matrix in each lane. The strides, in elements, are those between rows and between lanes.
  static QREPACK_INLINE void transpose(const Byte* from, Index from_rows, Index from_lanes, Byte* to, Index to_rows,
                                       Index to_lanes) {
    Bytes rows[8];
    for (int i = 0; i < 8; ++i) rows[i] = Bytes::load_lanes(from + i * from_rows * kBytes, from_lanes * kBytes);
    riffle<3, kBytes>(rows);
    for (int i = 0; i < 8; ++i) rows[i].store_lanes(to + i * to_rows * kBytes, to_lanes * kBytes);
  }

  // Whether the array holds the patch as the transpose of whole 8 x 8 matrices.
  QREPACK_INLINE bool is_transposed(const ScaleOrder& order) const {
    return order.group_stride == 1 && rows_ == kRows && groups_ == kGroups;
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

  // Marlin's shuffle of 64 rows is the transpose of an 8 x 8 matrix too. Where the array is the transposed one, each
  // group's turn takes 8 rows of all groups, in each lane.
  template <class Element>
  QREPACK_INLINE void gather(const ScaleArray& array, Element* patch) const {
    const Index stride = array.order.row_stride;
    for (Index g = 0; g < groups_; ++g) {
      const Byte* from = start<Element>(array, g);
      Element* values = patch + g * kRows;
      if constexpr (sizeof(Element) == kBytes) {
        if (is_transposed(array.order)) {
          if (g % kLanes == 0)
            transpose(from + g * (8 * stride - 1) * kBytes, stride, 8 * stride, bytes(patch + 8 * g), kRows, 8);
          continue;
        }
        if (array.order.shuffle == RowShuffle::kMarlinGroups) {
          transpose(from, 8, 0, bytes(values), 8, 0);
          continue;
        }
      }
      for_each_row(array.order, [=](int row, Index place) { values[row] = load_element<Element>(from, place); });
    }
  }

  QREPACK_INLINE void scatter(Bits* patch, const ScaleArray& array) const {
    const Index stride = array.order.row_stride;
    for (Index g = 0; g < groups_; ++g) {
      Byte* to = start<Bits>(array, g);
      Bits* values = patch + g * kRows;
      if (is_transposed(array.order)) {
        if (g % kLanes == 0)
          transpose(bytes(patch + 8 * g), kRows, 8, to + g * (8 * stride - 1) * kBytes, stride, 8 * stride);
      } else if (array.order.shuffle == RowShuffle::kMarlinGroups) {
        transpose(bytes(values), 8, 0, to, 8, 0);
      } else {
        for_each_row(array.order, [=](int row, Index place) { store_element(to, place, values[row]); });
      }
    }
  }

  // Leaves plain float shifts in shifts_.
  QREPACK_INLINE void read_shifts() {
    if (job_.shift.order.form == ShiftForm::kZeroPoint) {
      Byte zero_points[kGroups * kRows] = {};
      gather(job_.shift, zero_points);
      for (Index i = 0; i < groups_ * kRows; i += Floats::kSize) {
        (Floats::load<T>(bytes(scales_ + i)) * Floats::from_codes(zero_points + i))
            .template store<T>(bytes(shifts_ + i));
      }
      return;
    }
    gather(job_.shift, shifts_);
    if (job_.shift.order.form == ShiftForm::kMid) reflect();
    if (job_.shift.order.form == ShiftForm::kNegated) negate();
  }

  QREPACK_INLINE void negate() {
    for (Bits& shift : shifts_) shift ^= kSignBit;
  }

  // 8 * scale - x turns a shift into a mid, and a mid into a shift.
  QREPACK_INLINE void reflect() {
    constexpr int kVectors = Bytes::kSize / kBytes / Floats::kSize;
    for (Index i = 0, count = groups_ * kRows; i < count; i += Bytes::kSize / kBytes) {
      Floats reflected[kVectors];
      for (int j = 0; j < kVectors; ++j) {
        const Floats middle = Floats::load<T>(bytes(scales_ + i + j * Floats::kSize)) * Floats::all(kMidCode);
        // Times 8 is exact, and only an fp16 overflows sooner than a float.
        reflected[j] = (std::is_same_v<T, Float16> ? middle.rounded<T>() : middle) -
                       Floats::load<T>(bytes(shifts_ + i + j * Floats::kSize));
      }
      narrowed<T>(reflected).store(bytes(shifts_ + i));
    }
  }

  const ScaleJob job_;
  Index first_row_ = 0, rows_ = 0, first_group_ = 0, groups_ = 0;
  alignas(kCacheLine) Bits scales_[kGroups * kRows] = {}, shifts_[kGroups * kRows] = {};
};

template <class T>
void convert_patches(const ScaleJob& job, int threads) {
  using Patch = ScalePatch<T>;
  parallel_for(ceil_div(job.n, Patch::kRows), job.n * job.groups * 4, threads, [&](Index begin, Index end) {
    Patch patch(job);
    for (Index row = begin * Patch::kRows; row < end * Patch::kRows; row += Patch::kRows) {
      for (Index group = 0; group < job.groups; group += patch.kGroups) patch.convert(row, group);
    }
  });
}

inline void convert_scale_arrays(const ScaleJob& job, const Launch& launch) {
  const int threads = launch.threads;
  job.type == FloatType::kBFloat16 ? convert_patches<BFloat16>(job, threads) : convert_patches<Float16>(job, threads);
}

}  // namespace qrepack::cpu::QREPACK_ISA
