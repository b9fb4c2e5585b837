// Reads and writes tiles of the layouts that are made of fragments. See Note [Fragments].
//
// Where a unit is a single fragment, a vector is two whole runs. Elsewhere its words belong to different runs, and
// their codes move two at a time.
#pragma once

#include "cuda/tiles/tile.h"
#include "layouts/fragments.h"

namespace qrepack::cuda {

template <class Spec>
struct FragmentCodec {
  using Layout = Fragmented<Spec>;
  static constexpr int kVectors = kSlabRows * kTileColumns * Spec::kBits / 8 / kVectorBytes;

  struct Piece {
    bool is_used;
    Index byte;
    int start;  // In shared memory, the first code of the first word.
  };

  QREPACK_INLINE static Piece locate(Layout layout, const Tile& tile, Slab slab, unsigned index) {
    constexpr unsigned kPerBlock = Layout::kBlockBytes / kVectorBytes, kBlocksPerRow = kTileColumns / Spec::block().k;
    const unsigned block = index / kPerBlock, in_block = index % kPerBlock;
    const int row = block / kBlocksPerRow * Spec::block().n, column = block % kBlocksPerRow * Spec::block().k;
    const Offset unit = Spec::unit(in_block / kWays);
    const int word = in_block % kWays * 4;
    return {row < slab.rows && column < tile.columns,
            layout.block_byte(slab.first_row + row, tile.first_column + column) + in_block * kVectorBytes,
            SharedTile::offset(slab.first_shared_row + row + unit.n, column + unit.k) + distance_of_word(word)};
  }

  QREPACK_INLINE static void unpack(Layout layout, const Piece& piece, Vector vector, Byte* codes) {
    Byte* const start = codes + piece.start;
    if constexpr (kWays == 1) {
      store(start, unpack_run(vector, kEvenBytes));
      store(start + kPartner, unpack_run(vector, kOddBytes));
    } else {
      QREPACK_UNROLL
      for (int i = 0; i < 4; ++i) {
        Byte* const to = start + distance_of_word(i);
        const Word sorted = pick_bytes(vector.words[i] ^ flipped_word(layout), 0, kSortBytes);
        if constexpr (Spec::kBits == 8) {
          store_pairs(to, to + 8, sorted);
        } else {
          store_pairs(to, to + kPartner, sorted & kLowNibbles);
          store_pairs(to + 8, to + kPartner + 8, sorted >> 4 & kLowNibbles);
        }
      }
    }
  }

  QREPACK_INLINE static Vector pack(Layout layout, const Piece& piece, const Byte* codes) {
    const Byte* const start = codes + piece.start;
    Vector vector;
    if constexpr (kWays == 1) {
      const auto run = load<Vector>(start), partner = load<Vector>(start + kPartner);
      QREPACK_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Word own = run.words[i] | run.words[i + 2] << 4, other = partner.words[i] | partner.words[i + 2] << 4;
        vector.words[2 * i] = pick_bytes(own, other, kZipLow);
        vector.words[2 * i + 1] = pick_bytes(own, other, kZipHigh);
      }
    } else {
      QREPACK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Byte* const from = start + distance_of_word(i);
        if constexpr (Spec::kBits == 8) {
          vector.words[i] = zip_pairs(from, from + 8) ^ flipped_word(layout);
        } else {
          vector.words[i] = zip_pairs(from, from + kPartner) | zip_pairs(from + 8, from + kPartner + 8) << 4;
        }
      }
    }
    return vector;
  }

 private:
  using Pair = std::uint16_t;
  static constexpr unsigned kWays = Spec::kWays;
  static constexpr int kPartner = SharedTile::offset(Spec::partner().n, Spec::partner().k);
  static constexpr Word kEvenBytes = 0x6420, kOddBytes = 0x7531, kSortBytes = 0x3120;
  static constexpr Word kZipLow = 0x5140, kZipHigh = 0x7362;

  // From a unit's first code to the first code of one of its words.
  QREPACK_INLINE static constexpr int distance_of_word(unsigned word) {
    const int fragment = word % kWays;
    return SharedTile::offset(fragment * Spec::step().n, fragment * Spec::step().k + word / kWays * 2);
  }

  QREPACK_INLINE static Word flipped_word(Layout layout) { return layout.flipped_bits * 0x01010101u; }

  QREPACK_INLINE static Vector unpack_run(Vector fragment, Word bytes) {
    const Word first = pick_bytes(fragment.words[0], fragment.words[1], bytes);
    const Word second = pick_bytes(fragment.words[2], fragment.words[3], bytes);
    return {{first & kLowNibbles, second & kLowNibbles, first >> 4 & kLowNibbles, second >> 4 & kLowNibbles}};
  }

  QREPACK_INLINE static void store_pairs(Byte* low, Byte* high, Word both) {
    store(low, Pair(both));
    store(high, Pair(both >> 16));
  }

  QREPACK_INLINE static Word zip_pairs(const Byte* first, const Byte* second) {
    return pick_bytes(load<Pair>(first), load<Pair>(second), kZipLow);
  }
};

template <class Spec>
struct Tiles<Fragmented<Spec>> : BlockedTiles<Fragmented<Spec>, FragmentCodec<Spec>> {};

}  // namespace qrepack::cuda
