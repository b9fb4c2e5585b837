// Any layout to any other: a reader composed with a writer. See Note [Tiles].
#pragma once

#include "cpu/tiles/all.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

// A smaller output is likely to be in the cache, and to be read from there next.
constexpr Index kStreamedBytes = 2 << 20;

template <class From, class To>
constexpr Index kTileColumns = std::is_same_v<To, Plain>                                            ? kWideTile
                               : From::multiple().k > kNarrowTile || To::multiple().k > kNarrowTile ? kMediumTile
                                                                                                    : kNarrowTile;

template <class Output, class From, class To>
void repack_tiles(From from, const Byte* source, To to, Byte* target, int threads) {
  using Reader = Tiles<From, kTileColumns<From, To>>;
  using Writer = Tiles<To, kTileColumns<From, To>>;
  for_each_tile<kTileColumns<From, To>, Output>(to.shape, Writer::second_half(to), threads, [=](auto& tile) {
    Reader::read(from, source, tile);
    Writer::template write<Output>(to, target, tile);
  });
}

// A band of bytes is a small plain weight of its own. Its two halves belong to the two halves of the whole weight.
inline void repack_band(const RepackJob& job) {
  const Plain from = {{2 * job.band.count, job.shape.k}, 4};
  const TinyGemmCpu to = {job.shape, job.target_packing.block_rows, job.target_packing.pairs_halves};
  for_each_tile<kNarrowTile, Cached>(from.shape, job.band.count, 1, [&](auto& tile) {
    Tiles<Plain, kNarrowTile>::read(from, job.source, tile);
    tile.panels[0].first_row += job.band.first;
    tile.panels[1].first_row = tile.panels[0].first_row + job.shape.n / 2;
    Tiles<TinyGemmCpu, kNarrowTile>::write<Cached>(to, job.target, tile);
  });
}

inline void repack_codes(const RepackJob& job, const Launch& launch) {
  if (job.band.count > 0) return repack_band(job);
  const bool fills_lines = address_of(job.target) % kCacheLine == 0 && job.shape.k % kCacheLine == 0;
  visit_layout(job.source_packing, job.shape, [&](auto from) {
    visit_layout(job.target_packing, job.shape, [&](auto to) {
      if (fills_lines && to.bytes() >= kStreamedBytes)
        return repack_tiles<PastTheCache>(from, job.source, to, job.target, launch.threads);
      repack_tiles<Cached>(from, job.source, to, job.target, launch.threads);
    });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
