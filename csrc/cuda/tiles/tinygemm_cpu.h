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
    const unsigned block_bytes = layout.block_rows * kTileColumns / 2;
    const int row = index * kVectorBytes / block_bytes * layout.block_rows;
    const unsigned byte = index * kVectorBytes % block_bytes;
    if (row >= slab.rows) return {};
    const TinyGemmCpu::Block block = layout.block_at(slab.first_row + row);
    const auto bytes_per_k = unsigned(block.rows / 2);
    Piece piece = {byte < tile.columns * bytes_per_k, block.pairs_halves, block.byte(tile.first_column, byte), {}, {}};
    QREPACK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int k = (byte + half * kHalfBytes) / bytes_per_k, c = (byte + half * kHalfBytes) % bytes_per_k;
      piece.low[half] = SharedTile::offset(slab.first_shared_row + row + int(block.low_row(c)), k);
      piece.high[half] = SharedTile::offset(slab.first_shared_row + row + int(block.high_row(c)), k);
    }
    return piece;
  }

  QREPACK_INLINE static void unpack(TinyGemmCpu, const Piece& piece, Vector vector, Byte* codes) {
    for_each_byte(piece, [&](int i, int low, int high) {
      codes[low] = byte_of(vector, i) & 15;
      codes[high] = byte_of(vector, i) >> 4;
    });
  }

  QREPACK_INLINE static Vector pack(TinyGemmCpu, const Piece& piece, const Byte* codes) {
    Vector vector = {};
    for_each_byte(piece, [&](int i, int low, int high) {
      vector.words[i / 4] |= (Word{codes[low]} | Word{codes[high]} << 4) << i % 4 * 8;
    });
    return vector;
  }

 private:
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
