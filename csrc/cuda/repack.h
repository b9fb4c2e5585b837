// Any layout to any other. See Note [Phases].
#pragma once

#include "cuda/tiles/all.h"
#include "jobs.h"

namespace qrepack::cuda {

struct RepackKernel {
  using Job = RepackJob;
  using Shared = SharedTile;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static Index blocks(const Job& job) { return Tile::count(job.shape, second_half(job)); }

  QREPACK_INLINE static void load(const Job& job, unsigned block, int thread, Shared& shared) {
    read_tile(job.source_packing, job.shape, job.source, Tile::at(job.shape, second_half(job), block), thread, shared);
  }

  QREPACK_INLINE static void store(const Job& job, unsigned block, int thread, const Shared& shared) {
    const Tile tile = Tile::at(job.shape, second_half(job), block);
    visit_layout(job.target_packing, job.shape,
                 [&](auto layout) { Tiles<decltype(layout)>::write(layout, job.target, tile, thread, shared); });
  }

 private:
  QREPACK_INLINE static Index second_half(const Job& job) {
    return visit_layout(job.target_packing, job.shape,
                        [](auto layout) { return Tiles<decltype(layout)>::second_half(layout); });
  }
};

}  // namespace qrepack::cuda
