// The integer matmul for many rows on x86, where the arithmetic takes most of the time. See Note [Integer matmuls].
//
// A vector holds two columns of each of several input rows, and is multiplied by two codes of one feature. So each lane
// sums for one output, and a run ends without any sum across lanes, which keeps small groups cheap. The input is
// rearranged once. The codes are only widened, a panel at a time, and the panel stays in L2 while the rows pass over
// it.
#pragma once

#include "cpu/matmul/runs.h"

namespace qrepack::cpu::QREPACK_ISA {

class Panels {
 public:
  static constexpr Index kLanes = Floats::kSize;  // A block of the input has this many rows.

  Panels(const MatmulJob& job, const MeasuredInput& input)
      : job_(job),
        input_(input),
        runs_(input.runs),
        blocks_(ceil_div(input.sound_count, kLanes)),
        pairs_(blocks_ * kLanes * runs_.columns),
        run_values_(blocks_ * kLanes * runs_.count * 2) {}

  void run(int threads) const {
    arrange_input(threads);
    const Index height = kFeatures / job_.parts(), panels = ceil_div(job_.features_per_part(), height);
    // The rows are cut further if there are too few panels to keep every thread busy.
    const Index wanted_slices = lesser(ceil_div(blocks_, 2 * kTileBlocks), ceil_div(kTasksPerThread * threads, panels));
    const Index slice = lesser(kMostBlocks, round_up(ceil_div(blocks_, wanted_slices), kTileBlocks));
    const Index tasks = panels * ceil_div(blocks_, slice);
    const Index workers = workers_for(tasks, job_.shape.n * job_.shape.k * blocks_, threads);
    const Index side_count = kFeatures * runs_.stride, float_count = 2 * side_count + slice * kFeatures * kLanes;
    const Scratch<Short> codes(workers * kFeatures * kStride);
    const Scratch<float> floats(workers * float_count);
    share_tasks(tasks, workers, threads, [&](Index worker, Index task) {
      const Index first_line = task % panels * height, first_block = task / panels * slice;
      float* const own = floats.at(worker * float_count);
      multiply({{first_line, lesser(height, job_.features_per_part() - first_line)},
                {first_block, lesser(slice, blocks_ - first_block)},
                codes.at(worker * kFeatures * kStride),
                own,
                own + side_count,
                own + 2 * side_count});
    });
  }

 private:
  // The sums of a tile fill the registers.
  static constexpr int kTileBlocks = 2, kTileFeatures = kVectorRegisters >= 32 ? 8 : 6;
  // A tile's blocks stay in L1 for a panel's columns.
  static constexpr Index kFeatures = 48, kColumns = 512, kStride = kColumns + Runs::kStep;
  static constexpr Index kMostBlocks = 512 / kLanes, kTasksPerThread = 4, kPairsAtOnce = 4;

  struct Task {
    Rows lines, blocks;      // Rows of bytes, and blocks of the input.
    Short* codes;            // By feature and by column.
    float *scales, *shifts;  // By feature and by run.
    float* totals;           // By block, by feature and by lane.
  };

  QREPACK_INLINE Short* pairs_at(Index block, Index column) const {
    return pairs_.at((block * runs_.columns + column) * kLanes);
  }
  // The units of a block's rows, and then their negated sums.
  QREPACK_INLINE float* values_at(Index block, Index run) const {
    return run_values_.at((block * runs_.count + run) * 2 * kLanes);
  }

  // Lanes past the last row repeat it.
  void arrange_input(int threads) const {
    const Index workers = workers_for(blocks_, 4 * input_.sound_count * job_.shape.k, threads);
    const Index stride = runs_.columns + Runs::kStep;
    const Scratch<Short> all_shorts(workers * kLanes * stride);
    const Scratch<float> all_sums(workers * runs_.stride);
    share_tasks(blocks_, workers, threads, [&](Index worker, Index block) {
      Short* const shorts = all_shorts.at(worker * kLanes * stride);
      float* const negated_sums = all_sums.at(worker * runs_.stride);
      for (Index lane = 0; lane < kLanes; ++lane) {
        const Index row = input_.sound_row(lesser(block * kLanes + lane, input_.sound_count - 1));
        input_.shorten(row, shorts + lane * stride, negated_sums);
        for (Index run = 0; run < runs_.count; ++run) {
          values_at(block, run)[lane] = input_.units_of(row)[run];
          values_at(block, run)[kLanes + lane] = negated_sums[run];
        }
      }
      Short* const pairs = pairs_at(block, 0);
      for (Index column = 0, columns = runs_.columns; column < columns; column += 2) {
        QREPACK_UNROLLED for (Index lane = 0; lane < kLanes; ++lane) {
          std::memcpy(pairs + column * kLanes + 2 * lane, shorts + lane * stride + column, 2 * sizeof(Short));
        }
      }
    });
  }

  void multiply(const Task& task) const {
    // The panel's features are those of each part in turn. A last tile is filled up with the last feature.
    Index features[kFeatures], count = 0;
    for (int part = 0; part < job_.parts(); ++part) {
      const Rows own = features_in(job_, task.lines, part);
      widen_sides(job_, runs_, own, task.scales + count * runs_.stride, task.shifts + count * runs_.stride);
      for (Index f = 0; f < own.count; ++f) features[count++] = own.first + f;
    }
    for (; count % kTileFeatures != 0; ++count) {
      features[count] = features[count - 1];
      const Index side = count * runs_.stride;
      widen_sides(job_, runs_, {features[count], 1}, task.scales + side, task.shifts + side);
    }
    std::memset(task.totals, 0, task.blocks.count * kFeatures * kLanes * sizeof(float));

    const Index runs_at_once = kColumns / runs_.length;
    for (Index first_run = 0; first_run < runs_.count; first_run += runs_at_once) {
      const Rows runs = {first_run, lesser(runs_at_once, runs_.count - first_run)};
      for (Index block = 0; block < task.blocks.count;) {
        const bool is_whole = block + kTileBlocks <= task.blocks.count;
        for (Index first = 0; first < count; first += kTileFeatures) {
          for (Index f = first; block == 0 && f < first + kTileFeatures; ++f) {
            widen_codes(features[f], runs, task.codes + f * kStride);
          }
          is_whole ? add_tile<kTileBlocks>(task, block, first, runs) : add_tile<1>(task, block, first, runs);
        }
        block += is_whole ? kTileBlocks : 1;
      }
    }
    store(task);
  }

  // This also prefetches the codes of the feature's next runs.
  void widen_codes(Index feature, Rows runs, Short* to) const {
    const Index bytes = job_.plain_bytes(), first = runs.first * runs_.length;
    const Index columns = lesser(runs.count * runs_.length, runs_.columns - first);
    const auto mask = Short((1 << job_.packing.bits) - 1);
    Index byte = feature * job_.shape.k + first;
    int bit = 0;
    for (; byte >= bytes; byte -= bytes) bit += job_.packing.bits;
    prefetch_range(address_of(job_.codes) + byte + columns, columns);
    for (Index column = 0; column < columns; column += Runs::kStep, byte += Runs::kStep) {
      if (byte >= bytes) byte = 0, bit += job_.packing.bits;  // The next part begins inside this feature.
      const Byte* codes = job_.codes + byte;
      Byte padded[Runs::kStep];
      if (byte + Runs::kStep > bytes) {
        std::memset(padded, 0, sizeof padded);
        codes = static_cast<Byte*>(std::memcpy(padded, codes, bytes - byte));
      }
      QREPACK_UNROLLED for (Index i = 0; i < Runs::kStep; i += Shorts::kSize) {
        const Shorts wide =
            mask == 255 ? Shorts::from_int8(codes + i) : Shorts::from_uint8(codes + i).shifted_right(bit).masked(mask);
        wide.store(to + column + i);
      }
    }
  }

  template <int Blocks>
  void add_tile(const Task& task, Index block, Index first_feature, Rows runs) const {
    const Index block_stride = runs_.columns * kLanes, side_stride = runs_.stride;
    const bool has_shifts = job_.packing.bits < 8;
    const Short* pairs = pairs_at(task.blocks.first + block, runs.first * runs_.length);
    const Short* codes = task.codes + first_feature * kStride;
    float* const totals = task.totals + (block * kFeatures + first_feature) * kLanes;
    const float* const scales = task.scales + first_feature * side_stride;
    const float* const shifts = task.shifts + first_feature * side_stride;
    const float* const all_values = values_at(task.blocks.first + block, 0);
    const Index values_stride = 2 * kLanes * runs_.count;
    for (Index run = runs.first; run < runs.first + runs.count; ++run) {
      Words products[kTileFeatures][Blocks];
      QREPACK_UNROLLED for (int i = 0; i < kTileFeatures * Blocks; ++i) products[i / Blocks][i % Blocks] =
          Words::all(0);
      const Short* const end = codes + runs_.length_of(run);
      do {
        QREPACK_UNROLLED for (int step = 0; step < kPairsAtOnce; ++step, codes += 2, pairs += 2 * kLanes) {
          Shorts inputs[Blocks];
          QREPACK_UNROLLED for (int b = 0; b < Blocks; ++b) inputs[b] = Shorts::load(pairs + b * block_stride);
          QREPACK_UNROLLED for (int f = 0; f < kTileFeatures; ++f) {
            const Shorts pair = Shorts::pairs_of(codes + f * kStride);
            QREPACK_UNROLLED for (int b = 0; b < Blocks; ++b) products[f][b] =
                add_products(products[f][b], inputs[b], pair);
          }
        }
      } while (codes < end);
      QREPACK_UNROLLED for (int i = 0; i < kTileFeatures * Blocks; ++i) {
        const int f = i / Blocks, b = i % Blocks;
        const float* const values = all_values + b * values_stride + 2 * kLanes * run;
        float* const total = totals + (b * kFeatures + f) * kLanes;
        const Floats factor = Floats::all(scales[f * side_stride + run]) * load_floats(values);
        Floats sum = multiply_add(converted(products[f][b]), factor, load_floats(total));
        if (has_shifts)
          sum = multiply_add(Floats::all(shifts[f * side_stride + run]), load_floats(values + kLanes), sum);
        store_floats(sum, total);
      }
    }
  }

  void store(const Task& task) const {
    const Index first_row = task.blocks.first * kLanes;
    for (Index row = 0; row < lesser(task.blocks.count * kLanes, input_.sound_count - first_row); ++row) {
      const float* const totals = task.totals + row / kLanes * kFeatures * kLanes + row % kLanes;
      float in_order[kFeatures];
      for (Index f = 0; f < kFeatures; ++f) in_order[f] = totals[f * kLanes];
      Index done = 0;
      for (int part = 0; part < job_.parts(); ++part) {
        const Rows own = features_in(job_, task.lines, part);
        store_outputs(job_, input_.sound_row(first_row + row), own, in_order + done);
        done += own.count;
      }
    }
  }

  const MatmulJob& job_;
  const MeasuredInput& input_;
  const Runs runs_;
  const Index blocks_;
  const Scratch<Short> pairs_;  // By block, by pair of columns, and by lane.
  const Scratch<float> run_values_;
};

}  // namespace qrepack::cpu::QREPACK_ISA
