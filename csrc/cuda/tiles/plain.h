// Reads and writes tiles of the plain layout. Eight threads cover the 128 bytes of a row.
#pragma once

#include "cuda/tiles/tile.h"
#include "layouts/plain.h"

namespace qrepack::cuda {

template <>
struct Tiles<Plain> {
  QREPACK_INLINE static Index second_half(Plain layout) {
    return layout.bits == 4 ? layout.byte_rows() : aligned_second_half(layout.shape);
  }

  // For tiles without skew: plain is never both read and written.
  QREPACK_INLINE static void read(Plain layout, const Byte* data, const Tile& tile, int thread, SharedTile& shared) {
    if (column_of(thread) >= tile.columns) return;
    if (layout.bits == 4 && tile.partner_row == tile.first_row + layout.byte_rows()) {
      read_slabs<1>(layout, data, tile, thread, shared);
    } else {
      read_slabs<2>(layout, data, tile, thread, shared);
    }
  }

  // For 8 bits, or for 4 bits and an even number of rows.
  QREPACK_INLINE static void write(Plain layout, Byte* data, const Tile& tile, int thread, const SharedTile& shared) {
    const int column = column_of(thread);
    if (column >= tile.columns) return;
    const auto codes = [&](int row) { return load<Vector>(shared.codes + SharedTile::offset(row, column)); };
    QREPACK_UNROLL
    for (int i = 0; i < 2 * kPasses; ++i) {
      const Slab slab = tile.slab(i / kPasses);
      const int row = row_of(thread, i);
      if (slab.first_row + row >= layout.byte_rows() || (layout.bits == 4 && i >= kPasses)) continue;
      Vector packed = codes(slab.first_shared_row + row);
      if (layout.bits == 4) {
        const Vector high = codes(kSlabRows + tile.skew() + row);
        QREPACK_UNROLL
        for (int w = 0; w < 4; ++w)
          packed.words[w] = (packed.words[w] & kLowNibbles) | (high.words[w] & kLowNibbles) << 4;
      }
      store_row(layout, data + (slab.first_row + row) * layout.shape.k + tile.first_column + column,
                tile.columns - column, packed);
    }
  }

 private:
  static constexpr int kThreadsPerRow = kTileColumns / kVectorBytes;
  static constexpr int kPasses = kSlabRows * kThreadsPerRow / kThreads;

  QREPACK_INLINE static int column_of(unsigned thread) { return thread % kThreadsPerRow * kVectorBytes; }
  QREPACK_INLINE static int row_of(unsigned thread, int i) {
    return (thread + i % kPasses * kThreads) / kThreadsPerRow;
  }

  // With one slab, its bytes' high nibbles are the second slab.
  template <int Slabs>
  QREPACK_INLINE static void read_slabs(Plain layout, const Byte* data, const Tile& tile, int thread,
                                        SharedTile& shared) {
    const int column = column_of(thread);
    const Index byte_rows = layout.byte_rows();
    Vector vectors[Slabs * kPasses] = {};
    int first_bits[Slabs * kPasses] = {};
    QREPACK_UNROLL
    for (int i = 0; i < Slabs * kPasses; ++i) {
      const Slab slab = tile.slab(i / kPasses);
      if (row_of(thread, i) >= slab.rows) continue;
      Index row = slab.first_row + row_of(thread, i);
      // At most three rounds, and far cheaper than a 64-bit division.
      for (; row >= byte_rows; row -= byte_rows) first_bits[i] += layout.bits;
      vectors[i] = load_row(layout, data + row * layout.shape.k + tile.first_column + column, tile.columns - column);
    }
    const Word mask = 0x01010101u * ((1u << layout.bits) - 1);
    const auto unpack = [&](int row, Vector vector, int first_bit) {
      QREPACK_UNROLL
      for (int w = 0; w < 4; ++w) vector.words[w] = vector.words[w] >> first_bit & mask;
      store(shared.codes + SharedTile::offset(row, column), vector);
    };
    QREPACK_UNROLL
    for (int i = 0; i < Slabs * kPasses; ++i) {
      unpack(i / kPasses * kSlabRows + row_of(thread, i), vectors[i], first_bits[i]);
      if constexpr (Slabs == 1) unpack(kSlabRows + row_of(thread, i), vectors[i], 4);
    }
  }

  // Rows are aligned only if their length is a multiple of 16. Otherwise they go byte by byte.
  QREPACK_INLINE static Vector load_row(Plain layout, const Byte* from, int remaining) {
    if (layout.shape.k % kVectorBytes == 0) return load<Vector>(from);
    Vector vector = {};
    QREPACK_UNROLL
    for (int i = 0; i < kVectorBytes; ++i) {
      if (i < remaining) vector.words[i / 4] |= Word{from[i]} << i % 4 * 8;
    }
    return vector;
  }

  QREPACK_INLINE static void store_row(Plain layout, Byte* to, int remaining, Vector vector) {
    if (layout.shape.k % kVectorBytes == 0) return store(to, vector);
    QREPACK_UNROLL
    for (int i = 0; i < kVectorBytes; ++i) {
      if (i < remaining) to[i] = byte_of(vector, i);
    }
  }
};

}  // namespace qrepack::cuda
