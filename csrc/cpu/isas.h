#pragma once

#include "kernels.h"

namespace qrepack::cpu {

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
void multiply_floats(const MatmulJob& job, const Launch& launch);
}  // namespace avx2
namespace avx2_vnni {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
void multiply_floats(const MatmulJob& job, const Launch& launch);
}  // namespace avx512
namespace avx512_vnni {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

}  // namespace qrepack::cpu
