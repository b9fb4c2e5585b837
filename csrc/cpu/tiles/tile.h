// Note [Tiles]
// A conversion is one layout's reader followed by another's writer, with a tile in the L1 cache between them. A tile
// holds one code per byte, row by row. It has two panels, about half of the weight apart, because a plain byte holds
// one code from each half: that way each byte of the weight is visited once.
//
// The writer decides where the second half starts, so it always gets whole blocks. A reader serves any rows.
//
// A repack's tiles are as narrow as the layouts allow, so that reads and writes take short turns and overlap. But a
// row-major output gets wide ones, because memory takes short pieces of many rows slowly.
//
// Each layout specialises Tiles<Layout, Columns> with:
//
//   static Index second_half(layout)
//   static void read(layout, const Byte* data, Tile&)
//   template <class Output> static void write(layout, Byte* data, const Tile&)
#pragma once

#include "cpu/moves.h"
#include "cpu/parallel.h"

namespace qrepack::cpu::QREPACK_ISA {

constexpr Index kNarrowTile = 64, kMediumTile = 128, kWideTile = 256, kPanelRows = 64;

template <class Layout, Index Columns>
struct Tiles;

template <Index Columns>
struct PanelOf {
  Index first_row;
  Index rows;
  // A reader may decode whole blocks, which can reach up to kPanelRows beyond either end of the panel.
  alignas(kCacheLine) Byte codes[3 * kPanelRows][Columns];

  QREPACK_INLINE Index end_row() const { return first_row + rows; }
  QREPACK_INLINE Byte* row(Index n) { return codes[kPanelRows + n - first_row]; }
  QREPACK_INLINE const Byte* row(Index n) const { return codes[kPanelRows + n - first_row]; }
};

template <Index Columns>
struct TileOf {
  Index first_column;
  Index columns;
  PanelOf<Columns> panels[2];

  // The leading columns that fill whole vectors.
  QREPACK_INLINE Index vector_columns() const { return columns - columns % Bytes::kSize; }
};

// A tile of a row-major matrix touches more rows than hardware prefetchers follow, so each row fetches its next piece.
// The tensors of a mapped file start in the middle of a cache line. The next piece's first line is then here already,
// and it is the last one that is missing, so each line is named by its last byte.
template <Index Columns, Index ElementBytes = 1>
QREPACK_INLINE void prefetch_next_tile(const Byte* row) {
  prefetch_range(address_of(row) + Columns * ElementBytes + kCacheLine - 1, Columns * ElementBytes);
}

// Where the second half starts for a writer that needs whole panels.
QREPACK_INLINE Index aligned_second_half(Shape shape) {
  return lesser(shape.n, round_up(ceil_div(shape.n, 2), kPanelRows));
}

// Calls visit(tile) for each tile of a weight, in parallel. second_half must be at least half of the rows.
template <Index Columns, class Output, class Visit>
void for_each_tile(Shape shape, Index second_half, int threads, const Visit& visit) {
  const Index bands = ceil_div(second_half, kPanelRows);
  const Index tiles_per_band = ceil_div(shape.k, Columns);
  parallel_for(bands * tiles_per_band, shape.n * shape.k / 2, threads, [&](Index begin, Index end) {
    TileOf<Columns> tile;
    for (Index index = begin; index < end; ++index) {
      auto &first = tile.panels[0], &second = tile.panels[1];
      first.first_row = index / tiles_per_band * kPanelRows;
      first.rows = lesser(kPanelRows, second_half - first.first_row);
      second.first_row = lesser(shape.n, second_half + first.first_row);
      second.rows = lesser(first.rows, shape.n - second.first_row);
      tile.first_column = index % tiles_per_band * Columns;
      tile.columns = lesser(Columns, shape.k - tile.first_column);
      visit(tile);
    }
    Output::finish();
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
