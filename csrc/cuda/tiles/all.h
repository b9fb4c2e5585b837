#pragma once

#include "cuda/tiles/fragments.h"
#include "cuda/tiles/plain.h"
#include "cuda/tiles/tinygemm_cpu.h"
#include "packing.h"

namespace qrepack::cuda {

QREPACK_INLINE void read_tile(const Packing& packing, Shape shape, const Byte* data, const Tile& tile, int thread,
                              SharedTile& shared) {
  visit_layout(packing, shape, [&](auto layout) { Tiles<decltype(layout)>::read(layout, data, tile, thread, shared); });
}

}  // namespace qrepack::cuda
