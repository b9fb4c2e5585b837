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

// How many threads a job of `count` tasks and `bytes` in all is worth.
Index workers_for(Index count, Index bytes, int threads);

using WorkerTask = void (*)(const void* context, Index worker, Index task);

void run_tasks(Index count, Index workers, int threads, WorkerTask task, const void* context);

// Calls body(worker, task) for each task in [0, count). A worker takes the next task when it is free, so a slow or busy
// core holds nobody up. No two calls run at once with the same worker, which can therefore own memory.
template <class Body>
QREPACK_INLINE void share_tasks(Index count, Index workers, int threads, const Body& body) {
  const WorkerTask task = [](const void* context, Index worker, Index index) {
    (*static_cast<const Body*>(context))(worker, index);
  };
  run_tasks(count, workers, threads, task, &body);
}

}  // namespace qrepack::cpu
