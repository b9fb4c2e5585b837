// The table of CUDA kernels, for any way of running a grid: Runner::run<Kernel>(job, launch).
#pragma once

#include "cuda/dequantize.h"
#include "cuda/repack.h"
#include "cuda/scales.h"
#include "kernels.h"

namespace qrepack::cuda {

template <class Runner>
struct KernelTable {
  static void repack(const RepackJob& job, const Launch& launch) { Runner::template run<RepackKernel>(job, launch); }

  static void convert_scales(const ScaleJob& job, const Launch& launch) {
    if (job.type == FloatType::kBFloat16) return Runner::template run<ScaleKernel<BFloat16>>(job, launch);
    Runner::template run<ScaleKernel<Float16>>(job, launch);
  }

  static void dequantize(const DequantizeJob& job, const Launch& launch) {
    if (job.type == FloatType::kBFloat16) return Runner::template run<DequantizeKernel<BFloat16>>(job, launch);
    if (job.type == FloatType::kFloat16) return Runner::template run<DequantizeKernel<Float16>>(job, launch);
    Runner::template run<DequantizeKernel<Float32>>(job, launch);
  }

  static const Kernels& get() {
    static const Kernels kernels = {repack, convert_scales, dequantize, kVectorBytes};
    return kernels;
  }
};

}  // namespace qrepack::cuda
