// Launches the kernels. The CUDA runtime is linked statically, and starts only when first called.
#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>

#include "cuda/runtime.h"
#include "cuda/table.h"

namespace qrepack::cuda {
namespace {

// Enough loads in flight to fill the memory bus, and a budget of registers that nothing spills from.
constexpr int kBlocksPerMultiprocessor = 4;

template <class Kernel>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor) run_phases(const typename Kernel::Job job) {
  __shared__ typename Kernel::Shared shared;
  Kernel::load(job, blockIdx.x, threadIdx.x, shared);
  __syncthreads();
  Kernel::store(job, blockIdx.x, threadIdx.x, shared);
}

std::string describe(cudaError_t error) {
  cudaGetLastError();  // Clears it, so that it is not blamed on a later launch.
  return std::string(cudaGetErrorName(error)) + ": " + cudaGetErrorString(error);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error("A CUDA kernel of qrepack did not launch. " + describe(error));
}

struct DeviceRunner {
  template <class Kernel>
  static void run(const typename Kernel::Job& job, const Launch& launch) {
    const Index blocks = Kernel::blocks(job);
    if (blocks > std::numeric_limits<int>::max()) throw std::invalid_argument("the weight needs over 2^31 tiles");
    check(cudaSetDevice(launch.device));
    run_phases<Kernel><<<unsigned(blocks), kThreads, 0, reinterpret_cast<cudaStream_t>(launch.stream)>>>(job);
    check(cudaGetLastError());
  }
};

}  // namespace

const bool kIsBuilt = true;

std::string why_unavailable(int device) {
  cudaFuncAttributes attributes;
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) error = cudaFuncGetAttributes(&attributes, run_phases<RepackKernel>);
  return error == cudaSuccess ? "" : describe(error);
}

const Kernels& kernels() { return KernelTable<DeviceRunner>::get(); }

}  // namespace qrepack::cuda
