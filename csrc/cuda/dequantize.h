// Any layout to floats. See Note [Phases]. A thread keeps one column of vectors, and so one group, down the tile.
#pragma once

#include "cuda/tiles/all.h"
#include "jobs.h"

namespace qrepack::cuda {

template <class T>
struct DequantizeKernel {
  using Job = DequantizeJob;
  using Shared = SharedTile;

  static Index blocks(const Job& job) { return Tile::count(job.shape, aligned_second_half(job.shape)); }

  QREPACK_INLINE static void load(const Job& job, unsigned block, int thread, Shared& shared) {
    read_tile(job.format, job.shape, job.source, tile_at(job, block), thread, shared);
  }

  QREPACK_INLINE static void store(const Job& job, unsigned block, int thread, const Shared& shared) {
    const Tile tile = tile_at(job, block);
    // Each operation is rounded, as in quanto.
    if (job.format.type == CodeType::kInt8) {
      write(job, tile, thread, shared, [](Byte code, Group group) { return group.scale * float(std::int8_t(code)); });
    } else if (job.format.type == CodeType::kE4M3) {
      write_float8<E4M3>(job, tile, thread, shared);
    } else if (job.format.type == CodeType::kE4M3Fnuz) {
      write_float8<E4M3Fnuz>(job, tile, thread, shared);
    } else if (job.format.type == CodeType::kE5M2) {
      write_float8<E5M2>(job, tile, thread, shared);
    } else if (job.zero_points) {
      write(job, tile, thread, shared,
            [](Byte code, Group group) { return group.scale * float(std::int8_t(code - group.zero_point)); });
    } else {
      write(job, tile, thread, shared,
            [](Byte code, Group group) { return rounded<T>(group.scale * float(code)) - group.shift; });
    }
  }

 private:
  using Bits = typename T::Bits;
  static constexpr int kBytes = sizeof(Bits);
  static constexpr int kPerVector = kVectorBytes / kBytes;
  static constexpr int kThreadsPerRow = kTileColumns / kPerVector;
  static constexpr int kRowsPerPass = kThreads / kThreadsPerRow;
  using Codes = std::conditional_t<kPerVector == 8, std::uint64_t, Word>;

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

  template <class Value>
  QREPACK_INLINE static void write(const Job& job, const Tile& tile, unsigned thread, const Shared& shared,
                                   Value value) {
    const int column = thread % kThreadsPerRow * kPerVector;
    if (column >= tile.columns) return;
    const Index k = tile.first_column + column, group_size = job.group_size, group_of_k = k / group_size;
    for (int index = 0; index < 2; ++index) {
      const Slab slab = tile.slab(index);
      for (int row = thread / kThreadsPerRow; row < slab.rows; row += kRowsPerPass) {
        const Index n = slab.first_row + row;
        const Byte* const from = shared.codes + SharedTile::offset(slab.first_shared_row + row, column);
        Byte* const to = job.target + (n * job.shape.k + k) * kBytes;
        if (group_size % kPerVector == 0) {
          write_vector(to, cuda::load<Codes>(from), group_at(job, n * job.groups + group_of_k), value);
          continue;
        }
        for (int i = 0; i < kPerVector && column + i < tile.columns; ++i) {
          cuda::store(to + i * kBytes, narrow<T>(value(from[i], group_at(job, n * job.groups + (k + i) / group_size))));
        }
      }
    }
  }

  template <class Code>
  QREPACK_INLINE static void write_float8(const Job& job, const Tile& tile, unsigned thread, const Shared& shared) {
    write(job, tile, thread, shared, [](Byte code, Group group) {
      return group.scale * (widen<Float16>(Code::as_half(code)) * Code::kHalfFactor);
    });
  }

  template <class Value>
  QREPACK_INLINE static void write_vector(Byte* to, Codes codes, Group group, Value value) {
    Vector vector = {};
    QREPACK_UNROLL
    for (int i = 0; i < kPerVector; ++i) {
      vector.words[i * kBytes / 4] |= Word{narrow<T>(value(Byte(codes >> 8 * i), group))} << i * kBytes % 4 * 8;
    }
    cuda::store(to, vector);
  }
};

}  // namespace qrepack::cuda
