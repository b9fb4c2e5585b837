// Any layout to any other: a reader composed with a writer. See Note [Tiles].
#pragma once

#include "cpu/tiles/all.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class From, class To>
void repack_tiles(From from, const Byte* source, To to, Byte* target, int threads) {
  for_each_tile(to.shape, Tiles<To>::second_half(to), threads, [=](Tile& tile) {
    Tiles<From>::read(from, source, tile);
    Tiles<To>::write(to, target, tile);
  });
}

inline void repack_codes(const RepackJob& job, const Launch& launch) {
  visit_layout(job.source_format, job.shape, [&](auto from) {
    visit_layout(job.target_format, job.shape,
                 [&](auto to) { repack_tiles(from, job.source, to, job.target, launch.threads); });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
