// Any layout to floats. A group has at most 16 distinct values, so they are computed once and then looked up.
#pragma once

#include "cpu/tiles/all.h"
#include "jobs.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class T>
class Dequantizer {
 public:
  explicit Dequantizer(const DequantizeJob& job) : job_(job), group_size_(job.shape.k / job.groups) {}

  void write(const Tile& tile) const {
    const Index end = tile.first_column + tile.columns;
    for (Index k = tile.first_column; k < end;) {
      const Index group = k / group_size_;
      const Index count = lesser(end, (group + 1) * group_size_) - k;
      for (const Panel& panel : tile.panels) {
        if (panel.rows == 0) continue;
        Lookahead<kBytes> lookahead(output(panel.first_row, k), job_.shape.k, k);
        for (Index n = panel.first_row; n < panel.end_row(); ++n) {
          if (k == tile.first_column) lookahead.step();
          write_run(n * job_.groups + group, panel.row(n) + (k - tile.first_column), count, output(n, k));
        }
      }
      k += count;
    }
  }

 private:
  using Bits = typename T::Bits;
  static constexpr Index kBytes = sizeof(Bits);
  static constexpr int kTableSize = 16;

  QREPACK_INLINE Byte* output(Index n, Index k) const { return job_.target + (n * job_.shape.k + k) * kBytes; }

  // Rounds after each operation, as quanto does.
  QREPACK_INLINE void fill_table(Index group, Byte* table) const {
    static constexpr Byte kCodes[kTableSize] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Floats scale = Floats::all(T::widen(load_element<Bits>(job_.scale, group)));
    if (job_.zero_points) {
      // quanto subtracts in int8, which wraps around.
      Byte differences[kTableSize];
      for (int i = 0; i < kTableSize; ++i) differences[i] = Byte(i - job_.shift[group] + 128);
      for (int i = 0; i < kTableSize; i += Floats::kSize) {
        (scale * (Floats::from_codes(differences + i) - Floats::all(128))).template store<T>(table + i * kBytes);
      }
    } else {
      const Floats shift = Floats::all(T::widen(load_element<Bits>(job_.shift, group)));
      for (int i = 0; i < kTableSize; i += Floats::kSize) {
        const Floats product = (scale * Floats::from_codes(kCodes + i)).template rounded<T>();
        (product - shift).template store<T>(table + i * kBytes);
      }
    }
  }

  QREPACK_INLINE void write_run(Index group, const Byte* codes, Index count, Byte* to) const {
    Byte table[kTableSize * kBytes];
    fill_table(group, table);
    const Lookup<T> lookup(table);
    Index i = 0;
    for (; i + Bytes::kSize <= count; i += Bytes::kSize) lookup.apply(codes + i, to + i * kBytes);
    for (; i < count; ++i) store_element(to, i, load_element<Bits>(table, codes[i]));
  }

  const DequantizeJob job_;
  const Index group_size_;
};

template <class T, class From>
void dequantize_tiles(From from, const DequantizeJob& job, int threads) {
  const Dequantizer<T> dequantizer(job);
  // Floats can be written in any order, so the reader gets the tiles that suit it.
  for_each_tile(job.shape, Tiles<From>::second_half(from), threads, [=](Tile& tile) {
    Tiles<From>::read(from, job.source, tile);
    dequantizer.write(tile);
  });
}

inline void dequantize_codes(const DequantizeJob& job, int threads) {
  visit_layout(job.format, job.shape, [&](auto from) {
    visit_float_type(job.type, [&](auto type) { dequantize_tiles<decltype(type)>(from, job, threads); });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
