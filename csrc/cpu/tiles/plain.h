// Reads and writes tiles of the plain layout. See Note [Tiles].
#pragma once

#include "cpu/tiles/tile.h"
#include "layouts/plain.h"

namespace qrepack::cpu::QREPACK_ISA {

template <Index Columns>
struct Tiles<Plain, Columns> {
  using Tile = TileOf<Columns>;
  using Panel = PanelOf<Columns>;

  static Index second_half(Plain layout) {
    if (layout.bits == 8) return aligned_second_half(layout.shape);
    return lesser(layout.shape.n, layout.byte_rows() * (4 / layout.bits));
  }

  static void read(Plain layout, const Byte* data, Tile& tile) {
    const Panel &first = tile.panels[0], &second = tile.panels[1];
    if (layout.bits == 4 && second.first_row == first.first_row + layout.byte_rows() && second.rows == first.rows) {
      return read_both_nibbles(layout, data, tile);
    }
    for (Panel& panel : tile.panels) read_panel(layout, data, tile, panel);
  }

  // For 8 bits, or for 4 bits and an even number of rows.
  template <class Output>
  static void write(Plain layout, Byte* data, const Tile& tile) {
    const Panel &first = tile.panels[0], &second = tile.panels[1];
    if (layout.bits == 4) return write_rows<Output, true>(layout, data, tile, first, second);
    for (const Panel& panel : tile.panels) write_rows<Output, false>(layout, data, tile, panel, panel);
  }

 private:
  // Calls vector(k) for each whole vector of a row, and byte(k) for the rest. A full row is unrolled.
  template <class Vector, class Single>
  static QREPACK_INLINE void for_each_column(Index columns, Vector vector, Single byte) {
    if (columns == Columns) {
      for (Index k = 0; k < Columns; k += Bytes::kSize) vector(k);
      return;
    }
    Index k = 0;
    for (; k + Bytes::kSize <= columns; k += Bytes::kSize) vector(k);
    for (; k < columns; ++k) byte(k);
  }

  template <class Output, bool TwoNibbles>
  static void write_rows(Plain layout, Byte* data, const Tile& tile, const Panel& first, const Panel& second) {
    if (first.rows == 0) return;
    const Byte *low = first.row(first.first_row), *high = second.row(second.first_row);
    Index byte = layout.locate(first.first_row, tile.first_column).byte;
    for (Index rows = first.rows, columns = tile.columns; rows > 0; --rows) {
      Byte* to = data + byte;
      if (Output::kPrefetches) prefetch_next_tile<Columns>(to);
      for_each_column(
          columns,
          [=](Index k) {
            const Bytes codes = Bytes::load(low + k);
            Output::put(TwoNibbles ? join_nibbles(codes, Bytes::load(high + k)) : codes, to + k);
          },
          [=](Index k) { to[k] = TwoNibbles ? Byte(low[k] | high[k] << 4) : low[k]; });
      low += Columns, high += Columns, byte += layout.shape.k;
    }
  }

  static void read_both_nibbles(Plain layout, const Byte* data, Tile& tile) {
    Panel &first = tile.panels[0], &second = tile.panels[1];
    Byte *low = first.row(first.first_row), *high = second.row(second.first_row);
    Index byte = layout.locate(first.first_row, tile.first_column).byte;
    for (Index rows = first.rows, columns = tile.columns; rows > 0; --rows) {
      const Byte* from = data + byte;
      prefetch_next_tile<Columns>(from);
      for_each_column(
          columns,
          [=](Index k) {
            const Bytes both = Bytes::load(from + k);
            both.field(0, 4).store(low + k);
            both.field(4, 4).store(high + k);
          },
          [=](Index k) { low[k] = from[k] & 15, high[k] = from[k] >> 4; });
      low += Columns, high += Columns, byte += layout.shape.k;
    }
  }

  static void read_panel(Plain layout, const Byte* data, const Tile& tile, Panel& panel) {
    const Index bytes = layout.bytes();
    Position at = layout.locate(panel.first_row, tile.first_column);
    Byte* to = panel.row(panel.first_row);
    for (Index rows = panel.rows, columns = tile.columns; rows > 0; --rows) {
      const Byte* from = data + at.byte;
      prefetch_next_tile<Columns>(from);
      for_each_column(
          columns, [=](Index k) { Bytes::load(from + k).field(at.bit, layout.bits).store(to + k); },
          [=](Index k) { to[k] = Byte((from[k] >> at.bit) & ((1 << layout.bits) - 1)); });
      to += Columns, at.byte += layout.shape.k;
      if (at.byte >= bytes) at = {at.byte - bytes, at.bit + layout.bits};
    }
  }
};

}  // namespace qrepack::cpu::QREPACK_ISA
