// Reads and writes tiles of the tinygemm_cpu layout. See Note [Tiles].
//
// A block is the transpose of its rows, once these are joined in pairs. It is handled in strips of 16 or 8 bytes per k.
#pragma once

#include "cpu/tiles/tile.h"
#include "layouts/tinygemm_cpu.h"

namespace qrepack::cpu::QREPACK_ISA {

template <Index Columns>
struct Tiles<TinyGemmCpu, Columns> {
  using Tile = TileOf<Columns>;
  using Panel = PanelOf<Columns>;

  static Index second_half(TinyGemmCpu layout) { return aligned_second_half(layout.shape); }

  static void read(TinyGemmCpu layout, const Byte* data, Tile& tile) {
    for_each_block(layout, tile, [&](auto strips, Block block, Panel& panel) {
      const Byte* from = data + block.byte(tile.first_column, 0);
      Byte* rows = panel.row(block.first_row);
      strips.read(from, rows, tile.vector_columns());
      for_each_edge_byte(block, strips.covered(tile), tile.columns, [=](Index byte, Index low, Index high) {
        rows[low] = from[byte] & 15, rows[high] = from[byte] >> 4;
      });
    });
  }

  template <class Output>
  static void write(TinyGemmCpu layout, Byte* data, const Tile& tile) {
    for_each_block(layout, tile, [&](auto strips, Block block, const Panel& panel) {
      Byte* to = data + block.byte(tile.first_column, 0);
      const Byte* rows = panel.row(block.first_row);
      strips.template write<Output>(to, rows, tile.vector_columns());
      for_each_edge_byte(block, strips.covered(tile), tile.columns,
                         [=](Index byte, Index low, Index high) { to[byte] = Byte(rows[low] | rows[high] << 4); });
    });
  }

 private:
  using Block = TinyGemmCpu::Block;

  template <int Rows, bool PairsHalves>
  struct Strips {
    static constexpr Block kBlock{0, Rows, 0, PairsHalves};
    static constexpr int kBytesPerK = Rows / 2;
    static constexpr int kWidth = kBytesPerK < kLaneBytes ? kBytesPerK : kLaneBytes;
    // Each lane carries 16 values of k. These are the distances between a strip's vectors, and between their lanes.
    static constexpr Index kVectorStride = kBytesPerK * kLaneBytes / kWidth;
    static constexpr Index kLaneStride = kBytesPerK * kLaneBytes;

    static Index covered(const Tile& tile) { return tile.vector_columns(); }

    static QREPACK_INLINE void prefetch_next_tile(const Byte* block, Index k) {
      prefetch_range(address_of(block) + kBlock.byte(k + Columns, 0), Bytes::kSize * kBytesPerK);
    }

    static void read(const Byte* block, Byte* rows, Index columns) {
      for (Index k = 0; k < columns; k += Bytes::kSize) {
        prefetch_next_tile(block, k);
        for (int strip = 0; strip < kBytesPerK; strip += kWidth) {
          const Byte* from = block + kBlock.byte(k, strip);
          Bytes vectors[kWidth];
          for (int i = 0; i < kWidth; ++i) vectors[i] = Bytes::load_lanes(from + i * kVectorStride, kLaneStride);
          riffle<log2_of(kLaneBytes), 1>(vectors);
          for (int i = 0; i < kWidth; ++i) {
            vectors[i].field(0, 4).store(rows + kBlock.low_row(strip + i) * Columns + k);
            vectors[i].field(4, 4).store(rows + kBlock.high_row(strip + i) * Columns + k);
          }
        }
      }
    }

    // Where two strips fit one vector, each lane takes one, so that the bytes come out in the order of their addresses.
    static constexpr bool kSideBySide = kBytesPerK > kLaneBytes&& kBytesPerK == Bytes::kSize;

    static QREPACK_INLINE Bytes load(const Byte* at) {
      return kSideBySide ? Bytes::load_lanes(at, kBlock.low_row(kWidth) * Columns) : Bytes::load(at);
    }

    template <class Output>
    static void write(Byte* block, const Byte* rows, Index columns) {
      for (Index k = 0; k < columns; k += kSideBySide ? kLaneBytes : Bytes::kSize) {
        if (Output::kPrefetches && k % Bytes::kSize == 0) prefetch_next_tile(block, k);
        for (int strip = 0; strip < (kSideBySide ? kWidth : kBytesPerK); strip += kWidth) {
          Bytes vectors[kWidth];
          for (int i = 0; i < kWidth; ++i) {
            vectors[i] = join_nibbles(load(rows + kBlock.low_row(strip + i) * Columns + k),
                                      load(rows + kBlock.high_row(strip + i) * Columns + k));
          }
          riffle<log2_of(kWidth), 1>(vectors);
          Byte* to = block + kBlock.byte(k, strip);
          for (int i = 0; i < kWidth; ++i)
            Output::put_lanes(vectors[i], to + i * kVectorStride, kSideBySide ? kLaneBytes : kLaneStride);
        }
      }
    }
  };

  // For a last block of 48 rows, whose 24 bytes per k fill no whole number of lanes.
  struct NoStrips {
    static Index covered(const Tile&) { return 0; }
    static void read(const Byte*, Byte*, Index) {}
    template <class Output>
    static void write(Byte*, const Byte*, Index) {}
  };

  template <class AnyTile, class Visit>
  static QREPACK_INLINE void for_each_block(TinyGemmCpu layout, AnyTile& tile, const Visit& visit) {
    for (auto& panel : tile.panels) {
      for (Index n = panel.first_row; n < panel.end_row();) {
        const Block block = layout.block_at(n & -Index{layout.block_rows});
        const bool halves = block.pairs_halves;
        if (block.rows == 64) {
          halves ? visit(Strips<64, true>{}, block, panel) : visit(Strips<64, false>{}, block, panel);
        } else if (block.rows == 32) {
          halves ? visit(Strips<32, true>{}, block, panel) : visit(Strips<32, false>{}, block, panel);
        } else if (block.rows == 16 && !halves) {
          visit(Strips<16, false>{}, block, panel);
        } else {
          visit(NoStrips{}, block, panel);
        }
        n = block.first_row + block.rows;
      }
    }
  }

  // Calls visit(byte, low, high) with the offsets of one packed byte in the block, and of its codes in the panel.
  template <class Visit>
  static QREPACK_INLINE void for_each_edge_byte(Block block, Index begin, Index end, const Visit& visit) {
    for (Index k = begin; k < end; ++k) {
      for (Index c = 0; c < block.rows / 2; ++c) {
        visit(block.byte(k, c) - block.first_byte, block.low_row(c) * Columns + k, block.high_row(c) * Columns + k);
      }
    }
  }
};

}  // namespace qrepack::cpu::QREPACK_ISA
