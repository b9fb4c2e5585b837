#pragma once

#include "jobs.h"

namespace qrepack {

struct Launch;

// The kernels of one instruction set, or of CUDA.
struct Kernels {
  void (*repack)(const RepackJob&, const Launch&);
  void (*convert_scales)(const ScaleJob&, const Launch&);
  void (*dequantize)(const DequantizeJob&, const Launch&);
  void (*quantize)(const QuantizeJob&, const Launch&);
  void (*matmul)(const MatmulJob&, const Launch&);
  Index alignment;  // Of every buffer, in bytes.
};

struct Launch {
  bool is_on_cpu() const { return kernels->alignment == 1; }

  const Kernels* kernels;
  int threads;            // CPU only
  int device;             // CUDA only
  std::uintptr_t stream;  // CUDA only
};

}  // namespace qrepack
