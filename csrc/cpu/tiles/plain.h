// Reads and writes tiles of the plain layout. See Note [Tiles].
#pragma once

#include "cpu/tiles/tile.h"
#include "layouts/plain.h"

namespace qrepack::cpu::QREPACK_ISA {

template <>
struct Tiles<Plain> {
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
  static void write(Plain layout, Byte* data, const Tile& tile) {
    const Panel &first = tile.panels[0], &second = tile.panels[1];
    if (layout.bits == 4) return write_rows<true>(layout, data, tile, first, second);
    for (const Panel& panel : tile.panels) write_rows<false>(layout, data, tile, panel, panel);
  }

 private:
  template <bool TwoNibbles>
  static void write_rows(Plain layout, Byte* data, const Tile& tile, const Panel& first, const Panel& second) {
    if (first.rows == 0) return;
    const Index columns = tile.columns, vector_columns = tile.vector_columns();
    const Byte *low = first.row(first.first_row), *high = second.row(second.first_row);
    Index byte = layout.locate(first.first_row, tile.first_column).byte;
    Lookahead<1> lookahead(data + byte, layout.shape.k, tile.first_column);
    for (Index rows = first.rows; rows > 0; --rows) {
      Byte* to = data + byte;
      lookahead.step();
      Index k = 0;
      for (; k < vector_columns; k += Bytes::kSize) {
        (TwoNibbles ? join_nibbles(Bytes::load(low + k), Bytes::load(high + k)) : Bytes::load(low + k)).store(to + k);
      }
      for (; k < columns; ++k) to[k] = TwoNibbles ? Byte(low[k] | high[k] << 4) : low[k];
      low += Panel::kColumns, high += Panel::kColumns, byte += layout.shape.k;
    }
  }

  static void read_both_nibbles(Plain layout, const Byte* data, Tile& tile) {
    Panel &first = tile.panels[0], &second = tile.panels[1];
    const Index columns = tile.columns, vector_columns = tile.vector_columns();
    Byte *low = first.row(first.first_row), *high = second.row(second.first_row);
    const Byte* from = data + layout.locate(first.first_row, tile.first_column).byte;
    Lookahead<1> lookahead(from, layout.shape.k, tile.first_column);
    for (Index rows = first.rows; rows > 0; --rows) {
      lookahead.step();
      Index k = 0;
      for (; k < vector_columns; k += Bytes::kSize) {
        const Bytes both = Bytes::load(from + k);
        both.field(0, 4).store(low + k);
        both.field(4, 4).store(high + k);
      }
      for (; k < columns; ++k) low[k] = from[k] & 15, high[k] = from[k] >> 4;
      low += Panel::kColumns, high += Panel::kColumns, from += layout.shape.k;
    }
  }

  static void read_panel(Plain layout, const Byte* data, const Tile& tile, Panel& panel) {
    const Index columns = tile.columns, vector_columns = tile.vector_columns(), bytes = layout.bytes();
    Position at = layout.locate(panel.first_row, tile.first_column);
    Byte* to = panel.row(panel.first_row);
    Lookahead<1> lookahead(data + at.byte, layout.shape.k, tile.first_column);
    for (Index rows = panel.rows; rows > 0; --rows) {
      const Byte* from = data + at.byte;
      lookahead.step();
      Index k = 0;
      for (; k < vector_columns; k += Bytes::kSize) Bytes::load(from + k).field(at.bit, layout.bits).store(to + k);
      for (; k < columns; ++k) to[k] = Byte((from[k] >> at.bit) & ((1 << layout.bits) - 1));
      to += Panel::kColumns, at.byte += layout.shape.k;
      if (at.byte >= bytes) at = {at.byte - bytes, at.bit + layout.bits};
    }
  }
};

}  // namespace qrepack::cpu::QREPACK_ISA
