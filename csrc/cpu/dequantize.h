// Any layout to floats. With 2 or 4 bits, a group has at most 16 distinct values: they are computed once, then looked
// up.
#pragma once

#include "cpu/byte_products.h"
#include "cpu/tiles/all.h"
#include "kernels.h"

namespace qrepack::cpu::QREPACK_ISA {

// T is the type of the scales, and Value that of the target.
template <class T, class Value>
class Dequantizer {
 public:
  Dequantizer(const DequantizeJob& job, bool streams)
      : job_(job), streams_(streams), products_(byte_products_for<Value>(job.packing.type, streams)) {}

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
  static constexpr Index kBytes = sizeof(typename Value::Bits);
  static constexpr int kTableSize = 16;

  QREPACK_INLINE Byte* output(Index n, Index k) const {
    return job_.target + ((n - job_.panel.first) * job_.shape.k + k) * kBytes;
  }

  QREPACK_INLINE Floats scale_of(Index group) const {
    return Floats::all(T::widen(load_element<Bits>(job_.scale, group)));
  }

  static QREPACK_INLINE void store(Floats values, Byte* to) {
    (std::is_same_v<T, Value> ? values : values.rounded<T>()).template store<Value>(to);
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
        store(scale * (Floats::from_codes(differences + i) - Floats::all(128)), table + i * kBytes);
      }
    } else {
      const Floats shift = Floats::all(T::widen(load_element<Bits>(job_.shift, group)));
      for (int i = 0; i < kTableSize; i += Floats::kSize) {
        const Floats product = (scale * Floats::from_codes(kCodes + i)).template rounded<T>();
        store(product - shift, table + i * kBytes);
      }
    }
  }

  QREPACK_INLINE void write_run(Index group, const Byte* codes, Index count, Byte* to) const {
    if (products_) return products_(T::widen(load_element<Bits>(job_.scale, group)), codes, count, 0, to);
    Byte table[kTableSize * kBytes];
    fill_table(group, table);
    const Lookup<Value> lookup(table);
    Index i = 0;
    for (; i + Bytes::kSize <= count; i += Bytes::kSize) lookup.apply(codes + i, to + i * kBytes);
    for (; i < count; ++i) store_element(to, i, load_element<typename Value::Bits>(table, codes[i]));
  }

  const DequantizeJob job_;
  const bool streams_;
  const ByteProductsKernel products_;
};

// Whether the values of 8-bit codes are written past the cache. Few values stay there until a matmul reads them.
inline bool streams(const DequantizeJob& job) {
  constexpr Index kLeastValues = 8 << 20;
  const bool fills_lines = address_of(job.target) % kCacheLine == 0 && job.group_size % kCacheLine == 0;
  return Bytes::kCanStream && job.packing.bits == 8 && fills_lines && job.panel.count * job.shape.k >= kLeastValues;
}

// A row of 8-bit codes has one scale, so a longer run of it shares the work of setting up.
template <class T, class Value, class From, Index Columns = std::is_same_v<From, Marlin8> ? kWideTile : kMediumTile>
void dequantize_tiles(From from, const DequantizeJob& job, int threads) {
  using Reader = Tiles<From, Columns>;
  const Dequantizer<T, Value> dequantizer(job, streams(job));
  // Floats can be written in any order, so the reader gets the tiles that suit it.
  const Shape shape = {job.panel.count, job.shape.k};
  const Index second_half = shape.n == job.shape.n ? Reader::second_half(from) : aligned_second_half(shape);
  for_each_tile<Columns, PastTheCache>(shape, second_half, threads, [=](auto& tile) {
    for (auto& panel : tile.panels) panel.first_row += job.panel.first;
    Reader::read(from, job.source, tile);
    dequantizer.write(tile);
  });
}

constexpr Index kCodesAhead = 1024;

// Plain 8-bit codes are in the order of their values, so they need no tile.
template <class T, class Value>
void dequantize_bytes(const DequantizeJob& job, int threads) {
  const ByteProductsKernel products = byte_products_for<Value>(job.packing.type, streams(job));
  const Index size = job.group_size, first = job.panel.first * job.groups;
  parallel_for(job.panel.count * job.groups, job.panel.count * job.shape.k, threads, [&](Index begin, Index end) {
    for (Index group = begin; group < end; ++group) {
      const float scale = T::widen(load_element<typename T::Bits>(job.scale, first + group));
      products(scale, job.source + (first + group) * size, size, kCodesAhead,
               job.target + group * size * sizeof(typename Value::Bits));
    }
    PastTheCache::finish();
  });
}

template <class T, class Value>
void dequantize_to(const DequantizeJob& job, int threads) {
  if (job.packing.layout == Layout::kPlain && job.packing.bits == 8) return dequantize_bytes<T, Value>(job, threads);
  visit_layout(job.packing, job.shape, [&](auto from) {
    using From = decltype(from);
    if constexpr (std::is_same_v<T, Value> || std::is_same_v<From, Plain> || std::is_same_v<From, TinyGemmCpu>) {
      dequantize_tiles<T, Value>(from, job, threads);
    }
  });
}

inline void dequantize_codes(const DequantizeJob& job, const Launch& launch) {
  visit_float_type(job.type, [&](auto type) {
    using T = decltype(type);
    job.widens ? dequantize_to<T, Float32>(job, launch.threads) : dequantize_to<T, T>(job, launch.threads);
  });
}

}  // namespace qrepack::cpu::QREPACK_ISA
