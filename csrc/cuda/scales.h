// Scales and shifts from any layout's order and form to any other's. See Note [Phases].
//
// A block transposes a patch through shared memory, and walks each array along the direction in which it is dense.
#pragma once

#include "cuda/device.h"
#include "jobs.h"

namespace qrepack::cuda {

template <class T>
struct ScaleKernel {
  using Job = ScaleJob;
  using Bits = typename T::Bits;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kRows = ScaleOrder::kShuffledRows, kGroups = 16;

  struct Shared {
    // One word of padding keeps a walk along the groups off a single bank.
    Bits scale[kGroups][kRows + 2], shift[kGroups][kRows + 2];
  };

  static Index blocks(const Job& job) { return ceil_div(job.n, kRows) * ceil_div(job.groups, kGroups); }

  QREPACK_INLINE static void load(const Job& job, unsigned block, int thread, Shared& shared) {
    Bits scales[kPerThread] = {}, shifts[kPerThread] = {};
    QREPACK_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      const Cell scale = cell(job, job.scale.order, block, thread, i),
                 shift = cell(job, job.shift.order, block, thread, i);
      if (scale.is_used) scales[i] = cuda::load<Bits>(job.scale.data + scale.index * sizeof(Bits));
      if (!shift.is_used || job.shift.data == nullptr) continue;
      shifts[i] = job.shift.order.form == ShiftForm::kZeroPoint
                      ? Bits{job.shift.data[shift.index]}
                      : cuda::load<Bits>(job.shift.data + shift.index * sizeof(Bits));
    }
    QREPACK_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      const Cell scale = cell(job, job.scale.order, block, thread, i),
                 shift = cell(job, job.shift.order, block, thread, i);
      shared.scale[scale.group][scale.row] = scales[i];
      shared.shift[shift.group][shift.row] = shifts[i];
    }
  }

  QREPACK_INLINE static void store(const Job& job, unsigned block, int thread, const Shared& shared) {
    const ScaleOrder& order = job.target_scale.order;
    QREPACK_UNROLL
    for (int i = 0; i < kPerThread; ++i) {
      const Cell at = cell(job, order, block, thread, i);
      if (!at.is_used) continue;
      const Bits scale = shared.scale[at.group][at.row];
      const Bits shift = encode(order.form, scale, decode(job.shift.order.form, scale, shared.shift[at.group][at.row]));
      const Index byte = at.index * sizeof(Bits);
      if (order.interleaved()) {
        cuda::store(job.target_scale.data + byte, scale | Word{shift} << 16);
      } else {
        cuda::store(job.target_scale.data + byte, scale);
        if (job.shift.data != nullptr) cuda::store(job.target_shift.data + byte, shift);
      }
    }
  }

 private:
  static constexpr int kPerThread = kRows * kGroups / kThreads;

  struct Cell {
    bool is_used;
    int row, group;  // In the patch.
    Index index;     // In the array.
  };

  QREPACK_INLINE static Cell cell(const Job& job, const ScaleOrder& order, unsigned block, int thread, int i) {
    const auto patches_per_band = unsigned(ceil_div(job.groups, kGroups));
    const Index first_row = Index{block / patches_per_band} * kRows,
                first_group = Index{block % patches_per_band} * kGroups;
    const unsigned step = thread + i * kThreads;
    const int row = order.row_major() ? step / kGroups : step % kRows;
    const int group = order.row_major() ? step % kGroups : step / kRows;
    return {first_row + row < job.n && first_group + group < job.groups, row, group,
            order.index(first_row + shuffled(order.shuffle, row), first_group + group)};
  }

  // To a plain float shift.
  QREPACK_INLINE static Bits decode(ShiftForm form, Bits scale, Bits stored) {
    return form == ShiftForm::kZeroPoint ? narrow<T>(widen<T>(scale) * float(stored)) : encode(form, scale, stored);
  }

  // From a plain float shift. Both conversions are their own inverse, up to rounding.
  QREPACK_INLINE static Bits encode(ShiftForm form, Bits scale, Bits shift) {
    if (form == ShiftForm::kMid) return narrow<T>(rounded<T>(widen<T>(scale) * kMidCode) - widen<T>(shift));
    return form == ShiftForm::kNegated ? Bits(shift ^ kSignBit) : shift;
  }
};

}  // namespace qrepack::cuda
