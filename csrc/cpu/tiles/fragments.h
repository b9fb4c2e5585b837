// Reads and writes tiles of the layouts that are made of fragments. See Note [Tiles] and Note [Fragments].
//
// Each lane of a vector handles one unit.
#pragma once

#include "cpu/tiles/tile.h"
#include "layouts/fragments.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class Spec, Index Columns>
struct Tiles<Fragmented<Spec>, Columns> {
  static_assert(Columns % Spec::block().k == 0);
  using Tile = TileOf<Columns>;
  using Layout = Fragmented<Spec>;

  static Index second_half(Layout layout) { return aligned_second_half(layout.shape); }

  static void read(Layout layout, const Byte* data, Tile& tile) { for_each_unit<true>(layout, data, tile, read_unit); }

  template <class Output>
  static void write(Layout layout, Byte* data, const Tile& tile) {
    for_each_unit<Output::kPrefetches>(layout, data, tile, write_unit<Output>);
  }

 private:
  static constexpr int kWays = Spec::kWays;
  static constexpr int kWordBytes = 4;

  static QREPACK_INLINE constexpr Index distance(Offset offset) { return offset.n * Columns + offset.k; }

  static QREPACK_INLINE void read_unit(const Byte* unit, Byte* codes, Byte flipped_bits) {
    constexpr Index kLaneStride = distance(Spec::unit(1));
    Bytes fragments[kWays];
    for (int i = 0; i < kWays; ++i) fragments[i] = Bytes::load_lanes(unit + i * kLaneBytes, Layout::kUnitBytes);
    riffle<(kWays > 1 ? 2 : 0), kWordBytes>(fragments);
    for (int i = 0; i < kWays; ++i) {
      Byte* run = codes + i * distance(Spec::step());
      const Bytes sorted = fragments[i].evens_first();
      if constexpr (Spec::kBits == 8) {
        sorted.flipped(flipped_bits).store_lanes(run, kLaneStride);
      } else {
        const Bytes low = sorted.field(0, 4), high = sorted.field(4, 4);
        zip_low<8>(low, high).store_lanes(run, kLaneStride);
        zip_high<8>(low, high).store_lanes(run + distance(Spec::partner()), kLaneStride);
      }
    }
  }

  template <class Output>
  static QREPACK_INLINE void write_unit(Byte* unit, const Byte* codes, Byte flipped_bits) {
    constexpr Index kLaneStride = distance(Spec::unit(1));
    Bytes fragments[kWays];
    for (int i = 0; i < kWays; ++i) {
      const Byte* start = codes + i * distance(Spec::step());
      const Bytes run = Bytes::load_lanes(start, kLaneStride);
      if constexpr (Spec::kBits == 8) {
        fragments[i] = zip_low<1>(run, zip_high<8>(run, run)).flipped(flipped_bits);
      } else {
        const Bytes partner = Bytes::load_lanes(start + distance(Spec::partner()), kLaneStride);
        fragments[i] = join_nibbles(zip_low<1>(run, partner), zip_high<1>(run, partner));
      }
    }
    riffle<log2_of(kWays), kWordBytes>(fragments);
    for (int i = 0; i < kWays; ++i) Output::put_lanes(fragments[i], unit + i * kLaneBytes, Layout::kUnitBytes);
  }

  template <bool Prefetches, class Data, class AnyTile, class Visit>
  static QREPACK_INLINE void for_each_unit(Layout layout, Data* data, AnyTile& tile, Visit visit) {
    constexpr Index kRows = Spec::block().n, kColumns = Spec::block().k;
    const Index first_column = tile.first_column, columns = tile.columns;
    const Index next_block = layout.block_byte(0, kColumns), ahead = layout.block_byte(0, kWideTile);
    for (auto& panel : tile.panels) {
      if (panel.rows == 0) continue;
      for (Index n = panel.first_row - panel.first_row % kRows, end = panel.end_row(); n < end; n += kRows) {
        auto* const row = panel.row(n);
        Index byte = layout.block_byte(n, first_column);
        for (Index k = 0; k < columns; k += kColumns, byte += next_block) {
          if (Prefetches) prefetch_range(address_of(data) + byte + ahead, Layout::kBlockBytes);
          for (int u = 0; u < Layout::kUnits; u += Bytes::kSize / kLaneBytes) {
            visit(data + byte + u * Layout::kUnitBytes, row + k + distance(Spec::unit(u)), layout.flipped_bits);
          }
        }
      }
    }
  }
};

}  // namespace qrepack::cpu::QREPACK_ISA
