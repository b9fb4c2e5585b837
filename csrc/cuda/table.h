// The table of CUDA kernels, for any way of running a grid: Runner::run<Kernel>(job, launch).
#pragma once

#include "cuda/dequantize.h"
#include "cuda/quantize.h"
#include "cuda/repack.h"
#include "cuda/scales.h"
#include "kernels.h"

// Every kernel that the table runs, as X(name, type). The fatbin has one entry point for each, qrepack_<name>.
#define QREPACK_CUDA_KERNELS(X)                      \
  X(repack, RepackKernel)                            \
  X(scales_bfloat16, ScaleKernel<BFloat16>)          \
  X(scales_float16, ScaleKernel<Float16>)            \
  X(dequantize_bfloat16, DequantizeKernel<BFloat16>) \
  X(dequantize_float16, DequantizeKernel<Float16>)   \
  X(dequantize_float32, DequantizeKernel<Float32>)   \
  X(quantize_bfloat16, QuantizeKernel<BFloat16>)     \
  X(quantize_float16, QuantizeKernel<Float16>)       \
  X(quantize_float32, QuantizeKernel<Float32>)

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

  static void quantize(const QuantizeJob& job, const Launch& launch) {
    if (job.type == FloatType::kBFloat16) return Runner::template run<QuantizeKernel<BFloat16>>(job, launch);
    if (job.type == FloatType::kFloat16) return Runner::template run<QuantizeKernel<Float16>>(job, launch);
    Runner::template run<QuantizeKernel<Float32>>(job, launch);
  }

  static const Kernels& get() {
    static const Kernels kernels = {repack, convert_scales, dequantize, quantize, kVectorBytes};
    return kernels;
  }
};

}  // namespace qrepack::cuda
