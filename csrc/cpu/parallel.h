#pragma once

#include "common.h"

namespace qrepack::cpu {

using RangeTask = void (*)(const void* context, Index begin, Index end);

void run_ranges(Index count, Index bytes, int threads, RangeTask task, const void* context);

// Cuts [0, count) into one range per thread and calls body(begin, end) on each. `bytes`, the size of the whole job,
// keeps small jobs on fewer threads.
template <class Body>
QREPACK_INLINE void parallel_for(Index count, Index bytes, int threads, const Body& body) {
  const RangeTask task = [](const void* context, Index begin, Index end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_ranges(count, bytes, threads, task, &body);
}

}  // namespace qrepack::cpu
