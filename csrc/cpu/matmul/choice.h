// Gives each row of a matmul to the CPU kernel that suits it.
#pragma once

#include "cpu/matmul/dots.h"
#include "kernels.h"

// Elsewhere an integer product is no cheaper than a float one, so many rows are left to torch's dense matmul.
#if defined(QREPACK_ISA_AVX2) || defined(QREPACK_ISA_AVX512)
#define QREPACK_HAS_PANELS
#include "cpu/matmul/panels.h"
#endif

namespace qrepack::cpu::QREPACK_ISA {

void multiply_floats(const MatmulJob& job, const Launch& launch);

inline void multiply_spoiled_rows(const MatmulJob& job, const MeasuredInput& input, const Launch& launch) {
  const Index input_bytes = 2 * job.shape.k, output_bytes = 2 * job.shape.n;
  const Scratch<Byte> inputs(input.spoiled_count * input_bytes), outputs(input.spoiled_count * output_bytes);
  for (Index i = 0; i < input.spoiled_count; ++i) {
    std::memcpy(inputs.at(i * input_bytes), job.input + input.spoiled_row(i) * input_bytes, input_bytes);
  }
  MatmulJob gathered = job;
  gathered.input = inputs.at(0), gathered.rows = input.spoiled_count, gathered.target = outputs.at(0);
  multiply_floats(gathered, launch);
  for (Index i = 0; i < input.spoiled_count; ++i) {
    std::memcpy(job.target + input.spoiled_row(i) * output_bytes, outputs.at(i * output_bytes), output_bytes);
  }
}

inline bool suits_integers(const MatmulJob& job) {
  const bool has_integer_codes = job.packing.type == CodeType::kInt8 || job.packing.type == CodeType::kUnsigned;
  return has_integer_codes && job.packing.layout == Layout::kPlain && job.type != FloatType::kFloat32 &&
         Runs::suit(job);
}

// Widening a weight for the panels costs about as much as six rows. The dots are slower in short groups, and the float
// kernel is slower still.
inline Index fewest_panel_rows(const MatmulJob& job) {
  if (!Dots::suit(job)) return 4;
  if (job.groups > 1 && job.group_size < 64) return 12;
  const bool has_long_runs = job.groups == 1 || job.group_size > 64;
  return has_long_runs && Floats::kSize < 16 ? 24 : 16;
}

inline void multiply_codes(const MatmulJob& job, const Launch& launch) {
  if (!suits_integers(job)) return multiply_floats(job, launch);
  const MeasuredInput input(job, launch.threads);
#if defined(QREPACK_HAS_PANELS)
  if (input.sound_count >= fewest_panel_rows(job)) {
    Panels(job, input).run(launch.threads);
    if (input.spoiled_count > 0) multiply_spoiled_rows(job, input, launch);
    return;
  }
#endif
  if (input.sound_count == 0 || !Dots::suit(job)) return multiply_floats(job, launch);
  Dots(job, input).run(launch.threads);
  if (input.spoiled_count > 0) multiply_spoiled_rows(job, input, launch);
}

}  // namespace qrepack::cpu::QREPACK_ISA
