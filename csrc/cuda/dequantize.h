// Any layout to floats. See Note [Phases]. A thread keeps one column of vectors, and so one group, down the tile.
#pragma once

#include <math.h>

#include "cuda/decode.h"
#include "cuda/tiles/all.h"
#include "jobs.h"

namespace qrepack::cuda {

template <class T>
struct DequantizeKernel {
  using Job = DequantizeJob;
  using Shared = SharedTile;
  static constexpr int kBlocksPerMultiprocessor = std::is_same_v<T, Float32> ? kTightBlocks : 4;

  static Index blocks(const Job& job) { return Tile::count(job.shape, aligned_second_half(job.shape)); }

  QREPACK_INLINE static void load(const Job& job, unsigned block, int thread, Shared& shared) {
    read_tile(job.packing, job.shape, job.source, tile_at(job, block), thread, shared);
  }

  QREPACK_INLINE static void store(const Job& job, unsigned block, int thread, const Shared& shared) {
    const Tile tile = tile_at(job, block);
    visit_code_type(job.packing.type, [&](auto code) { write<decltype(code)>(job, tile, thread, shared); });
  }

 private:
  using Bits = typename T::Bits;
  static constexpr int kBytes = sizeof(Bits);
  static constexpr int kPerVector = kVectorBytes / kBytes;
  static constexpr int kThreadsPerRow = kTileColumns / kPerVector;
  static constexpr int kRowsPerPass = kThreads / kThreadsPerRow;
  static constexpr int kPasses = kSlabRows / kRowsPerPass;
  using Codes = Run<Word, kPerVector / 4>;

  struct Group {
    float scale, shift;
    Byte zero_point;
  };

  QREPACK_INLINE static Tile tile_at(const Job& job, unsigned block) {
    return Tile::at(job.shape, aligned_second_half(job.shape), block);
  }

  QREPACK_INLINE static Group group_at(const Job& job, Index index) {
    Group group = {widen<T>(cuda::load<Bits>(job.scale + index * kBytes)), 0, 0};
    if (job.zero_points) {
      group.zero_point = job.shift[index];
    } else if (job.shift != nullptr) {
      group.shift = widen<T>(cuda::load<Bits>(job.shift + index * kBytes));
    }
    return group;
  }

  template <class Code>
  QREPACK_INLINE static void write(const Job& job, const Tile& tile, unsigned thread, const Shared& shared) {
    const int column = thread % kThreadsPerRow * kPerVector, first_row = thread / kThreadsPerRow;
    if (column >= tile.columns) return;
    const Index k = tile.first_column + column;
    for (int index = 0; index < 2; ++index) {
      const Slab slab = tile.slab(index);
      const Index n = slab.first_row + first_row;
      const auto codes = [&](int row) {
        return shared.codes + SharedTile::offset(slab.first_shared_row + row, column);
      };
      Byte* to = job.target + (n * job.shape.k + k) * kBytes;
      if (job.group_size % kPerVector != 0) {
        for (int row = first_row; row < slab.rows; row += kRowsPerPass, to += kRowsPerPass * job.shape.k * kBytes) {
          for (int i = 0; i < kPerVector && column + i < tile.columns; ++i) {
            const Group group = group_at(job, (slab.first_row + row) * job.groups + (k + i) / job.group_size);
            const auto values = values_of<Code>(job, Codes{{codes(row)[i]}}, group);
            cuda::store(to + i * kBytes, Bits(values.elements[0]));
          }
        }
        continue;
      }
      // Every scale is asked for before the first store, which the compiler would not move a load across.
      Group groups[kPasses] = {};
      const Index first_group = n * job.groups + (job.groups == 1 ? 0 : k / job.group_size);
      QREPACK_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        if (first_row + pass * kRowsPerPass < slab.rows)
          groups[pass] = group_at(job, first_group + pass * kRowsPerPass * job.groups);
      }
      QREPACK_UNROLL
      for (int pass = 0; pass < kPasses; ++pass, to += kRowsPerPass * job.shape.k * kBytes) {
        const int row = first_row + pass * kRowsPerPass;
        if (row < slab.rows) cuda::store(to, values_of<Code>(job, cuda::load<Codes>(codes(row)), groups[pass]));
      }
    }
  }

  // Each operation is rounded, as in quanto.
  template <class Code>
  QREPACK_INLINE static auto values_of(const Job& job, Codes codes, Group group) {
    constexpr bool kIsUnsigned = std::is_same_v<Code, Unsigned>;
    float values[kPerVector];
    QREPACK_UNROLL
    for (int w = 0; w < kPerVector / 4; ++w) {
      const Word word = codes.elements[w];
      if (kIsUnsigned && job.zero_points) {
        // quanto subtracts in int8, which wraps around. The top bits take the borrows, so that none leaves its byte.
        const Word zeros = group.zero_point * 0x01010101u;
        numbers_of<Int8>(((word | 0x80808080) - (zeros & 0x7F7F7F7F)) ^ (~zeros & 0x80808080), values + 4 * w);
      } else {
        numbers_of<Code>(word, values + 4 * w);
      }
      if (const Word nans = hidden_nans<Code>(word)) {
        QREPACK_UNROLL
        for (int i = 0; i < 4; ++i) values[4 * w + i] = Byte(nans >> 8 * i) ? not_a_number() : values[4 * w + i];
      }
    }
    QREPACK_UNROLL
    for (int i = 0; i < kPerVector; ++i) values[i] = group.scale * (values[i] * factor_of<Code>());
    if constexpr (kIsUnsigned) {  // With zero-points the shift is 0, and this changes nothing.
      round_all<T>(values);
      QREPACK_UNROLL
      for (int i = 0; i < kPerVector; ++i) values[i] -= group.shift;
    }
    return narrowed<T>(values);
  }
};

}  // namespace qrepack::cuda
