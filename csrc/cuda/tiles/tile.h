// The CUDA form of Note [Tiles]. One block of threads handles one tile, in shared memory, one code per byte.
//
// A tile is made of slabs: 64 rows that start at a multiple of 64, so that they hold whole blocks of every layout. The
// first lies in the weight's first half and the second in the other. Where the plain layout is written and its half is
// not a multiple of 64, the rows that it needs of the other half reach into a third.
//
// Each layout specialises Tiles<Layout> with:
//
//   static Index second_half(layout)
//   static void read(layout, const Byte* data, const Tile&, int thread, SharedTile&)
//   static void write(layout, Byte* data, const Tile&, int thread, const SharedTile&)
#pragma once

#include "cuda/device.h"

namespace qrepack::cuda {

template <class Layout>
struct Tiles;

constexpr int kSlabRows = 64;
constexpr int kTileColumns = 128;
constexpr int kSlabs = 3;

struct SharedTile {
  // The padding after each row, and again after every 16, spreads each layout's accesses over the banks.
  static constexpr int kPitch = kTileColumns + kVectorBytes;

  // Adds up, offset(a + b) == offset(a) + offset(b), as long as the rows do not carry into the next 16.
  QREPACK_INLINE static constexpr int offset(unsigned row, unsigned column) {
    return row * kPitch + row / 16 * kVectorBytes + column;
  }

  alignas(kVectorBytes) Byte codes[kSlabs * kSlabRows * kPitch + kSlabs * kSlabRows];
};

struct Slab {
  Index first_row;
  int rows;
  int first_shared_row;
};

struct Tile {
  Index first_column;
  int columns;
  Index first_row;
  Index partner_row;  // Of the first row, in the second half.
  Index weight_rows;

  QREPACK_INLINE static Index count(Shape shape, Index second_half) {
    return ceil_div(second_half, kSlabRows) * ceil_div(shape.k, kTileColumns);
  }

  // The grid has fewer than 2^31 blocks, so the divisions need only 32 bits.
  QREPACK_INLINE static Tile at(Shape shape, Index second_half, unsigned block) {
    const auto tiles_per_band = unsigned(ceil_div(shape.k, kTileColumns));
    const Index row = Index{block / tiles_per_band} * kSlabRows, column = Index{block % tiles_per_band} * kTileColumns;
    return {column, int(lesser(kTileColumns, shape.k - column)), row, second_half + row, shape.n};
  }

  // How far into the second slab the second half starts.
  QREPACK_INLINE int skew() const { return int(partner_row) & (kSlabRows - 1); }

  QREPACK_INLINE Slab slab(int index) const {
    const Index first = index == 0 ? first_row : partner_row - skew() + (index - 1) * kSlabRows;
    const bool is_used = first < weight_rows && (index < 2 || skew() != 0);
    return {first, is_used ? int(lesser(kSlabRows, weight_rows - first)) : 0, index * kSlabRows};
  }
};

// Where the second half starts for a writer that needs whole slabs.
QREPACK_INLINE Index aligned_second_half(Shape shape) { return round_up(ceil_div(shape.n, 2), kSlabRows); }

// Tiles of a layout whose every 16 bytes lie inside one slab. Codec provides:
//
//   kVectors                              in a whole slab
//   Piece locate(layout, tile, slab, i)   with `is_used` and `byte`; consecutive i are consecutive in memory
//   unpack(layout, piece, Vector, Byte* codes)
//   Vector pack(layout, piece, const Byte* codes)
template <class Layout, class Codec>
struct BlockedTiles {
  static constexpr int kPerThread = Codec::kVectors / kThreads;

  QREPACK_INLINE static Index second_half(Layout layout) { return aligned_second_half(layout.shape); }

  QREPACK_INLINE static void read(Layout layout, const Byte* data, const Tile& tile, int thread, SharedTile& shared) {
    read_slabs<0, 2>(layout, data, tile, thread, shared);
    if (tile.skew() != 0) read_slabs<2, 1>(layout, data, tile, thread, shared);
  }

  QREPACK_INLINE static void write(Layout layout, Byte* data, const Tile& tile, int thread, const SharedTile& shared) {
    QREPACK_UNROLL
    for (int i = 0; i < 2 * kPerThread; ++i) {
      const auto piece = locate(layout, tile, thread, i);
      if (piece.is_used) store(data + piece.byte, Codec::pack(layout, piece, shared.codes));
    }
  }

 private:
  QREPACK_INLINE static auto locate(Layout layout, const Tile& tile, int thread, int i) {
    return Codec::locate(layout, tile, tile.slab(i / kPerThread), unsigned(thread + i % kPerThread * kThreads));
  }

  // All loads are issued before the first is used, so that their latencies overlap.
  template <int First, int Count>
  QREPACK_INLINE static void read_slabs(Layout layout, const Byte* data, const Tile& tile, int thread,
                                        SharedTile& shared) {
    typename Codec::Piece pieces[Count * kPerThread];
    Vector vectors[Count * kPerThread] = {};
    QREPACK_UNROLL
    for (int i = 0; i < Count * kPerThread; ++i) {
      pieces[i] = locate(layout, tile, thread, First * kPerThread + i);
      if (pieces[i].is_used) vectors[i] = load<Vector>(data + pieces[i].byte);
    }
    QREPACK_UNROLL
    for (int i = 0; i < Count * kPerThread; ++i) {
      if (pieces[i].is_used) Codec::unpack(layout, pieces[i], vectors[i], shared.codes);
    }
  }
};

}  // namespace qrepack::cuda
