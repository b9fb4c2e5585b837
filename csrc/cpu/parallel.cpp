#include "cpu/parallel.h"

#include <atomic>

#if !defined(_OPENMP)
#include <system_error>
#include <thread>
#include <vector>
#endif

namespace qrepack::cpu {

// The least work that pays for waking a pooled thread, or for starting a new one.
#if defined(_OPENMP)
constexpr Index kBytesPerThread = 64 << 10;
#else
constexpr Index kBytesPerThread = 1 << 20;
#endif

Index workers_for(Index count, Index bytes, int threads) {
  const Index workers = lesser(lesser(threads, count), bytes / kBytesPerThread);
  return workers > 1 ? workers : 1;
}

void run_ranges(Index count, Index bytes, int threads, RangeTask task, const void* context) {
  const Index parts = workers_for(count, bytes, threads);
  if (parts == 1) return task(context, 0, count);
  const auto run_part = [&](Index part) { task(context, count * part / parts, count * (part + 1) / parts); };

#if defined(_OPENMP)
  // The team keeps torch's size even for fewer parts: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel for schedule(static, 1) num_threads(threads)
  for (Index part = 0; part < parts; ++part) run_part(part);
#else
  std::vector<std::thread> workers;
  workers.reserve(parts - 1);
  for (Index part = 1; part < parts; ++part) {
    try {
      workers.emplace_back(run_part, part);
    } catch (const std::system_error&) {
      run_part(part);
    }
  }
  run_part(0);
  for (std::thread& worker : workers) worker.join();
#endif
}

void run_tasks(Index count, Index workers, int threads, WorkerTask task, const void* context) {
  std::atomic<Index> next = 0;
  parallel_for(workers, workers * kBytesPerThread, threads, [&](Index worker, Index) {
    for (Index index = next++; index < count; index = next++) task(context, worker, index);
  });
}

}  // namespace qrepack::cpu
