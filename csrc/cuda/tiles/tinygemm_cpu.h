// Reads and writes tiles of the tinygemm_cpu layout. Each k has a multiple of 8 bytes, so each half of a vector holds
// 16 rows of a single k.
#pragma once

#include "cuda/tiles/tile.h"
#include "layouts/tinygemm_cpu.h"

namespace qrepack::cuda {

struct TinyGemmCpuCodec {
  static constexpr int kVectors = kSlabRows * kTileColumns / 2 / kVectorBytes;
  static constexpr int kHalfBytes = kVectorBytes / 2;

  struct Piece {
    bool is_used;
    bool pairs_halves;
    Index byte;
    int low[2], high[2];  // In shared memory, the codes of each half's first byte.
  };

  QREPACK_INLINE static Piece locate(TinyGemmCpu layout, const Tile& tile, Slab slab, unsigned index) {
    // In a whole slab every block is whole, and divisions by a constant are shifts.
    if (slab.rows == kSlabRows && layout.block_rows == 64) return locate<true>(layout, 64, tile, slab, index);
    if (slab.rows == kSlabRows && layout.block_rows == 32) return locate<true>(layout, 32, tile, slab, index);
    if (slab.rows == kSlabRows) return locate<true>(layout, 16, tile, slab, index);
    return locate<false>(layout, layout.block_rows, tile, slab, index);
  }

  QREPACK_INLINE static void unpack(TinyGemmCpu, const Piece& piece, Vector vector, Byte* codes) {
    Vector lows, highs;
    QREPACK_UNROLL
    for (int w = 0; w < 4; ++w) {
      lows.words[w] = vector.words[w] & kLowNibbles, highs.words[w] = vector.words[w] >> 4 & kLowNibbles;
    }
    for_each_byte(piece,
                  [&](int i, int low, int high) { codes[low] = byte_of(lows, i), codes[high] = byte_of(highs, i); });
  }

  QREPACK_INLINE static Vector pack(TinyGemmCpu, const Piece& piece, const Byte* codes) {
    Vector vector = {};
    for_each_byte(piece, [&](int i, int low, int high) {
      // Sums, so that each code costs one multiply-add.
      vector.words[i / 4] += codes[low] * (Word{1} << i % 4 * 8);
      vector.words[i / 4] += codes[high] * (Word{16} << i % 4 * 8);
    });
    return vector;
  }

 private:
  template <bool IsWhole>
  QREPACK_INLINE static Piece locate(TinyGemmCpu layout, unsigned block_rows, const Tile& tile, Slab slab,
                                     unsigned index) {
    const unsigned block_bytes = block_rows * kTileColumns / 2, byte = index * kVectorBytes % block_bytes;
    const unsigned row = index * kVectorBytes / block_bytes * block_rows;
    if (!IsWhole && int(row) >= slab.rows) return {};
    const Index first_row = slab.first_row + row;
    const TinyGemmCpu::Block block = IsWhole ? layout.block_at(first_row, block_rows) : layout.block_at(first_row);
    const auto bytes_per_k = unsigned(block.rows / 2);
    Piece piece = {byte < tile.columns * bytes_per_k, block.pairs_halves, block.byte(tile.first_column, byte), {}, {}};
    QREPACK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const unsigned k = (byte + half * kHalfBytes) / bytes_per_k, c = (byte + half * kHalfBytes) % bytes_per_k;
      piece.low[half] = SharedTile::offset(slab.first_shared_row + row + unsigned(block.low_row(c)), k);
      piece.high[half] = SharedTile::offset(slab.first_shared_row + row + unsigned(block.high_row(c)), k);
    }
    return piece;
  }

  // Two copies of the loop, so that every distance is a constant.
  template <class Visit>
  QREPACK_INLINE static void for_each_byte(const Piece& piece, Visit visit) {
    piece.pairs_halves ? for_each_byte<1>(piece, visit) : for_each_byte<2>(piece, visit);
  }

  template <int RowStep, class Visit>
  QREPACK_INLINE static void for_each_byte(const Piece& piece, Visit visit) {
    QREPACK_UNROLL
    for (int i = 0; i < kVectorBytes; ++i) {
      const int distance = SharedTile::offset(i % kHalfBytes * RowStep, 0);
      visit(i, piece.low[i / kHalfBytes] + distance, piece.high[i / kHalfBytes] + distance);
    }
  }
};

template <>
struct Tiles<TinyGemmCpu> : BlockedTiles<TinyGemmCpu, TinyGemmCpuCodec> {};

}  // namespace qrepack::cuda
