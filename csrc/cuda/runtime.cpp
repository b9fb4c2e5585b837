// Loads the embedded fatbin into each device's primary context, which is torch's, and launches its kernels.
#include "cuda/runtime.h"

#include <array>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>

#include "cuda/driver.h"
#include "cuda/table.h"

namespace qrepack::cuda {

extern const unsigned char kFatbin[];  // cmake/embed.cmake writes it.

namespace {

#define QREPACK_NAME(name, ...) "qrepack_" #name,
constexpr const char* kNames[] = {QREPACK_CUDA_KERNELS(QREPACK_NAME)};
constexpr std::size_t kCount = std::size(kNames);

template <class Kernel>
constexpr std::size_t position_of() {
#define QREPACK_IS_KERNEL(name, ...) std::is_same_v<Kernel, __VA_ARGS__>,
  constexpr bool matches[] = {QREPACK_CUDA_KERNELS(QREPACK_IS_KERNEL)};
  std::size_t position = 0;
  while (position < kCount && !matches[position]) ++position;
  return position;
}

// Makes a context current, and afterwards gives the thread back the one that it had.
class InContext {
 public:
  explicit InContext(Driver::Handle context) {
    driver().check(driver().push_context(context), "enter the GPU's context");
  }
  InContext(const InContext&) = delete;
  ~InContext() {
    Driver::Handle left;
    driver().pop_context(&left);
  }
};

struct Loaded {
  Driver::Handle context;
  std::array<Driver::Handle, kCount> functions;
};

// Every function is loaded now, because loading one may synchronise, which a launch must not.
Loaded load_onto(int ordinal) {
  const Driver& api = driver();
  Loaded loaded;
  int device;
  api.check(api.get_device(&device, ordinal), "find the GPU");
  api.check(api.retain_primary_context(&loaded.context, device), "open the GPU's context");
  const InContext in_context(loaded.context);
  Driver::Handle module;
  api.check(api.load_module(&module, kFatbin), "load its kernels");
  for (std::size_t i = 0; i < kCount; ++i) {
    api.check(api.get_function(&loaded.functions[i], module, kNames[i]), "find one of its kernels");
  }
  return loaded;
}

// Nothing is ever unloaded: when the process ends, the driver may already have gone.
const Loaded& loaded_on(int ordinal) {
  static std::mutex mutex;
  static std::map<int, Loaded> by_device;
  const std::lock_guard lock(mutex);
  const auto found = by_device.find(ordinal);
  return (found != by_device.end() ? found : by_device.emplace(ordinal, load_onto(ordinal)).first)->second;
}

struct DriverRunner {
  template <class Kernel>
  static void run(typename Kernel::Job job, const Launch& launch) {
    constexpr std::size_t position = position_of<Kernel>();
    static_assert(position < kCount, "QREPACK_CUDA_KERNELS in table.h must list this kernel");
    const Index blocks = Kernel::blocks(job);
    if (blocks > std::numeric_limits<int>::max()) throw std::invalid_argument("the weight needs over 2^31 tiles");
    const Loaded& loaded = loaded_on(launch.device);
    const InContext in_context(loaded.context);
    void* arguments[] = {&job};
    driver().check(driver().launch(loaded.functions[position], unsigned(blocks), 1, 1, kThreads, 1, 1, 0,
                                   reinterpret_cast<Driver::Handle>(launch.stream), arguments, nullptr),
                   "launch a CUDA kernel");
  }
};

}  // namespace

const bool kIsBuilt = true;

std::string why_unavailable(int device) {
  try {
    loaded_on(device);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

const Kernels& kernels() { return KernelTable<DriverRunner>::get(); }

}  // namespace qrepack::cuda
