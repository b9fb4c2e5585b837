// The calls of the CUDA driver that qrepack makes, under cuda.h's own declarations. A launch is checked as the driver
// would check it, and then the kernel's source runs on the host.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>

#include "../native/host_grid.h"
#include "streams.h"

using namespace stand_in;

struct CUctx_st {
  int device;
};

struct CUfunc_st {
  CUcontext context;
  std::string name;
  Step (*bind)(const void* job, unsigned blocks);
};

namespace {

constexpr unsigned kArchitecture = 90;
CUctx_st primary_contexts[] = {{0}, {1}};
thread_local std::vector<CUcontext> contexts;

template <class Kernel>
Step bind(const void* job, unsigned blocks) {
  return [job = *static_cast<const typename Kernel::Job*>(job), blocks] {
    for (unsigned block = 0; block < blocks; ++block) HostGrid<false>::run_block<Kernel>(job, block);
  };
}

template <class T>
T read(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// Whether a fatbin has machine code for this architecture, or PTX that it could compile.
bool has_code(const char* fatbin) {
  const char* entry = fatbin + read<uint16_t>(fatbin + 6);
  for (const char* end = entry + read<uint64_t>(fatbin + 8); entry < end;
       entry += read<uint32_t>(entry + 4) + read<uint64_t>(entry + 8)) {
    const bool is_ptx = read<uint16_t>(entry) == 1;
    const auto architecture = read<uint32_t>(entry + 28);
    if (is_ptx ? architecture <= kArchitecture : architecture == kArchitecture) return true;
  }
  return false;
}

template <class T>
CUresult give(T* out, T value) {
  *out = value;
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return ordinal < kDevices ? give(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &primary_contexts[device]);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) { return give(flags, 0u), give(active, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, &primary_contexts[current_device]); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "CUDA_ERROR"); }

CUresult cuGetErrorString(CUresult result, const char** text) {
  return give(text, result == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal" : "refused by the stand-in");
}

// The runtime's current device is that of the current context, so one that is never popped shows in torch.
CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(&primary_contexts[current_device]);
  return give(&current_device, context->device);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  cuCtxGetCurrent(context);
  current_device = contexts.back()->device;
  contexts.pop_back();
  return CUDA_SUCCESS;
}

// A module is no more than the context that it was loaded into.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto fatbin = static_cast<const char*>(image);
  if (read<uint32_t>(fatbin) != 0xBA55ED50) return CUDA_ERROR_INVALID_IMAGE;
  if (!has_code(fatbin)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  return give(module, reinterpret_cast<CUmodule>(&primary_contexts[current_device]));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* wanted) {
  using namespace qrepack;
  using namespace qrepack::cuda;
#define STAND_IN_FIND(name, ...)                  \
  if (std::strcmp(wanted, "qrepack_" #name) == 0) \
    return give(function, new CUfunc_st{reinterpret_cast<CUcontext>(module), #name, bind<__VA_ARGS__>});
  QREPACK_CUDA_KERNELS(STAND_IN_FIND)
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream handle, void** arguments, void** extra) {
  const Lock lock;
  Stream& stream = stream_of(handle);
  if (function->context->device != current_device || stream.device != current_device) return CUDA_ERROR_INVALID_HANDLE;
  const bool is_one_row = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  if (grid_x == 0 || block_x != qrepack::cuda::kThreads || !is_one_row || extra != nullptr)
    return CUDA_ERROR_INVALID_VALUE;
  ++machine.counts[function->name];
  enqueue(stream, function->bind(arguments[0], grid_x));
  return CUDA_SUCCESS;
}

// torch looks up many more calls of the driver than it makes.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(+[] { return CUDA_ERROR_NOT_SUPPORTED; });
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
}
