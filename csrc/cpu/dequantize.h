// Any layout to floats. With 2 or 4 bits, a group has at most 16 distinct values: they are computed once, then looked
// up.
#pragma once

#include "cpu/byte_products.h"
#include "cpu/tiles/all.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

template <class T>
class Dequantizer {
 public:
  Dequantizer(const DequantizeJob& job, bool streams)
      : job_(job), streams_(streams), products_(byte_products_for<T>(job.format.type, streams)) {}

  template <Index Columns>
  void write(const TileOf<Columns>& tile) const {
    const Index end = tile.first_column + tile.columns;
    for (Index k = tile.first_column; k < end;) {
      const Index group = k / job_.group_size;
      const Index count = lesser(end, (group + 1) * job_.group_size) - k;
      for (const auto& panel : tile.panels) {
        for (Index n = panel.first_row; n < panel.end_row(); ++n) {
          if (k == tile.first_column && !streams_) prefetch_next_tile<Columns, kBytes>(output(n, k));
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

  QREPACK_INLINE Floats scale_of(Index group) const {
    return Floats::all(T::widen(load_element<Bits>(job_.scale, group)));
  }

  // Rounds after each operation, as quanto does.
  QREPACK_INLINE void fill_table(Index group, Byte* table) const {
    static constexpr Byte kCodes[kTableSize] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Floats scale = scale_of(group);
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
    if (products_) return products_(T::widen(load_element<Bits>(job_.scale, group)), codes, count, 0, to);
    Byte table[kTableSize * kBytes];
    fill_table(group, table);
    const Lookup<T> lookup(table);
    Index i = 0;
    for (; i + Bytes::kSize <= count; i += Bytes::kSize) lookup.apply(codes + i, to + i * kBytes);
    for (; i < count; ++i) store_element(to, i, load_element<Bits>(table, codes[i]));
  }

  const DequantizeJob job_;
  const bool streams_;
  const ByteProductsKernel products_;
};

// Whether the values of 8-bit codes are written past the cache. Few values stay there until a matmul reads them.
inline bool streams(const DequantizeJob& job) {
  constexpr Index kLeastValues = 8 << 20;
  const bool fills_lines = address_of(job.target) % kCacheLine == 0 && job.group_size % kCacheLine == 0;
  return Bytes::kCanStream && job.format.bits == 8 && fills_lines && job.shape.n * job.shape.k >= kLeastValues;
}

template <class T, class From>
void dequantize_tiles(From from, const DequantizeJob& job, int threads) {
  // A row of 8-bit codes has one scale, so a longer run of it shares the work of setting up.
  constexpr Index kColumns = std::is_same_v<From, Marlin8> ? kWideTile : kMediumTile;
  using Reader = Tiles<From, kColumns>;
  const Dequantizer<T> dequantizer(job, streams(job));
  // Floats can be written in any order, so the reader gets the tiles that suit it.
  for_each_tile<kColumns, PastTheCache>(job.shape, Reader::second_half(from), threads, [=](auto& tile) {
    Reader::read(from, job.source, tile);
    dequantizer.write(tile);
  });
}

// Plain 8-bit codes are in the order of their values, so they need no tile.
template <class T>
void dequantize_bytes(const DequantizeJob& job, int threads) {
  constexpr Index kAhead = 1024, kBytes = sizeof(typename T::Bits);
  const ByteProductsKernel products = byte_products_for<T>(job.format.type, streams(job));
  const Index size = job.group_size;
  parallel_for(job.shape.n * job.groups, job.shape.n * job.shape.k, threads, [&](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      const float scale = T::widen(load_element<typename T::Bits>(job.scale, group));
      products(scale, job.source + group * size, size, kAhead, job.target + group * size * kBytes);
    }
    PastTheCache::finish();
  });
}

inline void dequantize_codes(const DequantizeJob& job, const Launch& launch) {
  visit_float_type(job.type, [&](auto type) {
    using T = decltype(type);
    if (job.format.layout == Layout::kPlain && job.format.bits == 8) return dequantize_bytes<T>(job, launch.threads);
    visit_layout(job.format, job.shape, [&](auto from) { dequantize_tiles<T>(from, job, launch.threads); });
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
