// Any layout to any other: a reader composed with a writer. See Note [Tiles].
#pragma once

#include "cpu/tiles/all.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

// A smaller output is likely to be in the cache, and to be read from there next.
constexpr Index kStreamedBytes = 2 << 20;

template <class Output, class From, class To>
void repack_tiles(From from, const Byte* source, To to, Byte* target, int threads) {
  constexpr bool kHasWideBlocks = From::multiple().k > kNarrowTile || To::multiple().k > kNarrowTile;
  constexpr Index kColumns = std::is_same_v<To, Plain> ? kWideTile : kHasWideBlocks ? kMediumTile : kNarrowTile;
  for_each_tile<kColumns, Output>(to.shape, Tiles<To, kColumns>::second_half(to), threads, [=](auto& tile) {
    Tiles<From, kColumns>::read(from, source, tile);
    Tiles<To, kColumns>::template write<Output>(to, target, tile);
  });
}

inline void repack_codes(const RepackJob& job, const Launch& launch) {
  const bool fills_lines = address_of(job.target) % kCacheLine == 0 && job.shape.k % kCacheLine == 0;
  visit_layout(job.source_format, job.shape, [&](auto from) {
    visit_layout(job.target_format, job.shape, [&](auto to) {
      if (fills_lines && to.bytes() >= kStreamedBytes)
        return repack_tiles<PastTheCache>(from, job.source, to, job.target, launch.threads);
      repack_tiles<Cached>(from, job.source, to, job.target, launch.threads);
    });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
