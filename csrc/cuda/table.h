// The table of CUDA kernels, for any way of running a grid: Runner::run<Kernel>(job, launch).
#pragma once

#include "cuda/dequantize.h"
#include "cuda/matmul.h"
#include "cuda/quantize.h"
#include "cuda/repack.h"
#include "cuda/scales.h"
#include "kernels.h"

#define QREPACK_CUDA_MATMULS(X, name, T)                               \
  X(matmul_bytes_1_##name, MatmulKernel<T, Reading::kBytes, 1>)        \
  X(matmul_bytes_4_##name, MatmulKernel<T, Reading::kBytes, 4>)        \
  X(matmul_bytes_8_##name, MatmulKernel<T, Reading::kBytes, 8>)        \
  X(matmul_packed_1_##name, MatmulKernel<T, Reading::kPackedCodes, 1>) \
  X(matmul_packed_4_##name, MatmulKernel<T, Reading::kPackedCodes, 4>) \
  X(matmul_packed_8_##name, MatmulKernel<T, Reading::kPackedCodes, 8>) \
  X(matmul_singly_##name, MatmulKernel<T, Reading::kOneCode, 1>)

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
  X(quantize_float32, QuantizeKernel<Float32>)       \
  QREPACK_CUDA_MATMULS(X, bfloat16, BFloat16)        \
  QREPACK_CUDA_MATMULS(X, float16, Float16)          \
  QREPACK_CUDA_MATMULS(X, float32, Float32)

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

  static void matmul(const MatmulJob& job, const Launch& launch) {
    if (job.type == FloatType::kBFloat16) return matmul_as<BFloat16>(MatmulPlan::of(job), launch);
    if (job.type == FloatType::kFloat16) return matmul_as<Float16>(MatmulPlan::of(job), launch);
    matmul_as<Float32>(MatmulPlan::of(job), launch);
  }

  template <class T>
  static void matmul_as(const MatmulPlan& plan, const Launch& launch) {
    if (!plan.has_vectors()) return Runner::template run<MatmulKernel<T, Reading::kOneCode, 1>>(plan, launch);
    plan.packing.bits == 8 ? matmul_by<T, Reading::kBytes>(plan, launch)
                           : matmul_by<T, Reading::kPackedCodes>(plan, launch);
  }

  template <class T, Reading Kind>
  static void matmul_by(const MatmulPlan& plan, const Launch& launch) {
    if (plan.rows == 1) return Runner::template run<MatmulKernel<T, Kind, 1>>(plan, launch);
    if (plan.rows <= 4) return Runner::template run<MatmulKernel<T, Kind, 4>>(plan, launch);
    Runner::template run<MatmulKernel<T, Kind, 8>>(plan, launch);
  }

  static const Kernels& get() {
    static const Kernels kernels = {repack, convert_scales, dequantize, quantize, matmul, kVectorBytes};
    return kernels;
  }
};

}  // namespace qrepack::cuda
