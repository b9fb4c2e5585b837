#pragma once

#include "jobs.h"

namespace qrepack::cpu {

// The kernels of one instruction set.
struct Kernels {
  void (*repack)(const RepackJob&, int threads);
  void (*convert_scales)(const ScaleJob&, int threads);
  void (*dequantize)(const DequantizeJob&, int threads);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}

}  // namespace qrepack::cpu
