// The integer matmul for a few rows, where reading the codes takes most of the time. See Note [Integer matmuls].
//
// A vector holds consecutive columns, so the codes are read in their order, once, and never stored. A byte holds a code
// of each of several features. Those are not shifted apart: the products of the whole byte, less those of its lower
// codes, are the products of its top code times a power of two.
#pragma once

#include "cpu/matmul/runs.h"

namespace qrepack::cpu::QREPACK_ISA {

class Dots {
 public:
  // The codes in a byte must belong to the same column. With groups, quanto's packing may cut a feature in two.
  static bool suit(const MatmulJob& job) { return job.groups == 1 || job.shape.n % job.parts() == 0; }

  Dots(const MatmulJob& job, const MeasuredInput& input)
      : job_(job),
        input_(input),
        runs_(input.runs),
        shorts_(input.sound_count * runs_.columns),
        negated_sums_(input.sound_count * runs_.stride) {
    for (Index row = 0; row < input.sound_count; ++row) {
      input.shorten(input.sound_row(row), shorts_.at(row * runs_.columns), negated_sums_.at(row * runs_.stride));
    }
  }

  void run(int threads) const {
    const Index byte_rows = job_.features_per_part(), bands = ceil_div(byte_rows, kBand), k = job_.shape.k;
    const Index workers = workers_for(bands, job_.shape.n * k * (input_.sound_count + 1), threads);
    const Index tasks = lesser(bands, round_up(ceil_div(byte_rows * k, kTaskBytes), workers));
    const Index side_count = round_up(2 * job_.parts() * kBand * runs_.stride, kCacheLine);
    const Scratch<float> sides(workers * side_count);

    // The last step of a row reads past it, so the bands that would leave the codes are read from a copy.
    const Index excess = runs_.columns - k, safe_bands = (byte_rows - lesser(byte_rows, ceil_div(excess, k))) / kBand;
    const Index copied = excess > 0 ? (byte_rows - safe_bands * kBand) * k : 0;
    const Scratch<Byte> copy(copied + excess);
    if (excess > 0) {
      std::memcpy(copy.at(0), job_.codes + safe_bands * kBand * k, copied);
      std::memset(copy.at(copied), 0, excess);
    }

    share_tasks(tasks, workers, threads, [&](Index worker, Index task) {
      for (Index index = bands * task / tasks; index < bands * (task + 1) / tasks; ++index) {
        const Rows rows = {index * kBand, lesser(kBand, byte_rows - index * kBand)};
        const bool is_copied = excess > 0 && index >= safe_bands;
        const Byte* const codes = is_copied ? copy.at((index - safe_bands) * kBand * k) : job_.codes + rows.first * k;
        float* const scales = sides.at(worker * side_count);
        multiply({rows, codes, scales, scales + side_count / 2});
      }
    });
  }

 private:
  static constexpr Index kBand = 16, kTaskBytes = 1 << 20, kBytesAhead = 1024;

  // Rows of bytes that stay in the cache while each batch of input rows passes over them.
  struct Band {
    Rows rows;
    const Byte* codes;
    float *scales, *shifts;  // By part, by row of bytes, and by run.
  };

  void multiply(const Band& band) const {
    for (int part = 0; part < job_.parts(); ++part) {
      const Rows features = features_in(job_, band.rows, part);
      const Index first = part * kBand * runs_.stride, end = first + features.count * runs_.stride;
      widen_sides(job_, runs_, features, band.scales + first, band.shifts + first);
      for (Index i = end; i < first + band.rows.count * runs_.stride; ++i) band.scales[i] = band.shifts[i] = 0;
    }
    if (job_.parts() == 1) multiply_rows<1, 4>(band, 0);
    // Short runs end too often to keep their float sums anywhere but in registers, which takes a smaller batch.
    const bool is_short = runs_.length == Runs::kStep;
    if (job_.parts() == 2) is_short ? multiply_rows<2, 2>(band, 0) : multiply_rows<2, 4>(band, 0);
    if (job_.parts() == 4) is_short ? multiply_rows<4, 1>(band, 0) : multiply_rows<4, 2>(band, 0);
  }

  template <int Parts, int Batch>
  void multiply_rows(const Band& band, Index first_row) const {
    for (; first_row + Batch <= input_.sound_count; first_row += Batch) {
      float totals[Batch][Parts][kBand];
      sum_band<Parts, Batch, most_unrolled_steps(Parts, Batch)>(band, first_row, totals);
      for (int i = 0; i < Batch * Parts; ++i) {
        const int row = i / Parts, part = i % Parts;
        store_outputs(job_, input_.sound_row(first_row + row), features_in(job_, band.rows, part), totals[row][part]);
      }
    }
    if constexpr (Batch > 1) multiply_rows<Parts, Batch / 2>(band, first_row);
  }

  // In a short run of few products, the loop over its steps costs as much as the products do. So the usual groups each
  // get a version without that loop. 8-bit codes need none, since they wait for the memory.
  static constexpr int most_unrolled_steps(int parts, int batch) {
    if (parts == 1 || parts * batch > 4) return 0;
    return parts * batch == 2 ? 4 : 1;
  }

  // Takes the version for runs of `Steps` steps if it fits, and otherwise tries a shorter one. 0 fits any run.
  template <int Parts, int Batch, int Steps>
  void sum_band(const Band& band, Index first_row, float (&totals)[Batch][Parts][kBand]) const {
    if constexpr (Steps > 0) {
      const bool fits = runs_.length == Steps * Runs::kStep && runs_.columns == runs_.count * runs_.length;
      if (!fits) return sum_band<Parts, Batch, Steps - 1>(band, first_row, totals);
    }
    // This many rows of bytes are taken together, so that they share each load of the input.
    constexpr int kLines = Parts * Batch >= 4 ? 1 : 4 / (Parts * Batch);
    for (Index line = 0; line < band.rows.count; line += kLines) {
      sum<Parts, Batch, kLines, Steps>(band, line, first_row, totals);
    }
  }

  // Lines past the end of the band repeat its last one.
  template <int Parts, int Batch, int Lines, int Steps>
  QREPACK_INLINE void sum(const Band& band, Index first_line, Index first_row,
                          float (&totals)[Batch][Parts][kBand]) const {
    constexpr int kBits = 8 / Parts, kSums = Lines * Batch * Parts;
    constexpr Index kColumns = (Steps > 0 ? Steps : 1) * Runs::kStep;  // Of one turn of the innermost loop.
    const Runs runs = runs_;
    const Byte* codes[Lines];
    Index sides[Lines];
    for (int l = 0; l < Lines; ++l) {
      const Index line = lesser(first_line + l, band.rows.count - 1);
      codes[l] = band.codes + line * job_.shape.k, sides[l] = line * runs.stride;
    }
    // The lines are read side by side, but later ones are fetched in the order of their addresses, which memory
    // prefers.
    const std::uintptr_t ahead = address_of(codes[0]) + Lines * job_.shape.k + kBytesAhead;
    const Short* const shorts = shorts_.at(first_row * runs.columns);

    Floats sums[kSums];
    QREPACK_UNROLLED for (Floats& each : sums) each = Floats::all(0);
    Index column = 0;
    for (Index first_run = 0; first_run < runs.count; first_run += Floats::kSize) {
      float factors[kSums][Floats::kSize];
      QREPACK_UNROLLED for (int i = 0; i < kSums; ++i) {
        const int part = i % Parts, row = i / Parts % Batch, l = i / Parts / Batch;
        const Index side = part * kBand * runs.stride + sides[l] + first_run;
        Floats units = load_floats(input_.units_of(input_.sound_row(first_row + row)) + first_run);
        if (part > 0) units = units * Floats::all(1.0f / float(1 << part * kBits));
        store_floats(load_floats(band.scales + side) * units, factors[i]);
        if constexpr (Parts > 1) {
          const float* const negated = negated_sums_.at((first_row + row) * runs.stride + first_run);
          sums[i] = multiply_add(load_floats(band.shifts + side), load_floats(negated), sums[i]);
        }
      }
      for (Index run = 0, count = lesser(Floats::kSize, runs.count - first_run); run < count; ++run) {
        Words products[kSums];
        QREPACK_UNROLLED for (Words& each : products) each = Words::all(0);
        const Index end = lesser(column + runs.length, runs.columns);
        do {
          prefetch_range(ahead + Lines * column, Lines * kColumns);
          QREPACK_UNROLLED for (Index i = 0; i < kColumns; i += Shorts::kSize) {
            QREPACK_UNROLLED for (int l = 0; l < Lines; ++l) {
              add_step<Parts, Batch>(codes[l] + column + i, shorts + column + i, runs.columns,
                                     products + l * Batch * Parts);
            }
          }
          column += kColumns;
        } while (Steps == 0 && column < end);
        QREPACK_UNROLLED for (int i = 0; i < kSums; ++i) {
          const Words own = i % Parts == 0 ? products[i] : products[i] - products[i - 1];
          sums[i] = multiply_add(converted(own), Floats::all(factors[i][run]), sums[i]);
        }
      }
    }
    QREPACK_UNROLLED for (int i = 0; i < kSums; ++i) {
      totals[i / Parts % Batch][i % Parts][first_line + i / Parts / Batch] = sum_of(sums[i]);
    }
  }

  // Each part gets the products of its own codes and of those below them in the byte.
  template <int Parts, int Batch>
  static QREPACK_INLINE void add_step(const Byte* codes, const Short* shorts, Index stride, Words* products) {
    const Shorts bytes = Parts == 1 ? Shorts::from_int8(codes) : Shorts::from_uint8(codes);
    QREPACK_UNROLLED for (int part = 0; part < Parts; ++part) {
      const Shorts low = part == Parts - 1 ? bytes : bytes.masked(Short((1 << (part + 1) * 8 / Parts) - 1));
      QREPACK_UNROLLED for (int row = 0; row < Batch; ++row) {
        products[row * Parts + part] =
            add_products(products[row * Parts + part], low, Shorts::load(shorts + row * stride));
      }
    }
  }

  const MatmulJob& job_;
  const MeasuredInput& input_;
  const Runs runs_;
  const Scratch<Short> shorts_;
  const Scratch<float> negated_sums_;
};

}  // namespace qrepack::cpu::QREPACK_ISA
