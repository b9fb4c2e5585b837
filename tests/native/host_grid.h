// Runs the source of the CUDA kernels on the CPU, over the same grid. This is not a GPU run.
#pragma once

#include <cstring>
#include <memory>

#include "cuda/table.h"

// Threads run one after the other, so a result that depends on their order differs between the two directions.
template <bool Reversed>
struct HostGrid {
  template <class Kernel>
  static void run(const typename Kernel::Job& job, const qrepack::Launch&) {
    const qrepack::Index blocks = Kernel::blocks(job);
    for (qrepack::Index i = 0; i < blocks; ++i) run_block<Kernel>(job, unsigned(Reversed ? blocks - 1 - i : i));
  }

  template <class Kernel>
  static void run_block(const typename Kernel::Job& job, unsigned block) {
    using qrepack::cuda::kThreads;
    const auto shared = std::make_unique<typename Kernel::Shared>();
    std::memset(shared.get(), Reversed ? 0xA5 : 0x5A, sizeof *shared);
    for (int i = 0; i < kThreads; ++i) Kernel::load(job, block, Reversed ? kThreads - 1 - i : i, *shared);
    for (int i = 0; i < kThreads; ++i) Kernel::store(job, block, Reversed ? kThreads - 1 - i : i, *shared);
  }
};
