// The entry points of the fatbin. This is all that nvcc compiles: runtime.cpp finds them by name and launches them.
#include "cuda/table.h"

namespace qrepack::cuda {

template <class Kernel>
__device__ __forceinline__ void run_phases(const typename Kernel::Job& job) {
  __shared__ typename Kernel::Shared shared;
  Kernel::load(job, blockIdx.x, threadIdx.x, shared);
  __syncthreads();
  Kernel::store(job, blockIdx.x, threadIdx.x, shared);
}

#define QREPACK_DEFINE_ENTRY(name, ...)                                                           \
  extern "C" __global__ void __launch_bounds__(kThreads, (__VA_ARGS__::kBlocksPerMultiprocessor)) \
      qrepack_##name(const __VA_ARGS__::Job job) {                                                \
    run_phases<__VA_ARGS__>(job);                                                                 \
  }
QREPACK_CUDA_KERNELS(QREPACK_DEFINE_ENTRY)

}  // namespace qrepack::cuda
