#include "cuda/driver.h"

#include <stdexcept>
#include <string>

#if defined(_WIN32)
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace qrepack::cuda {
namespace {

#if defined(_WIN32)
HMODULE open_library() {
  if (const HMODULE library = LoadLibraryExA("nvcuda.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32)) return library;
  throw std::runtime_error("NVIDIA's driver, nvcuda.dll, did not load: error " + std::to_string(GetLastError()));
}

void* address_of(HMODULE library, const char* name) { return reinterpret_cast<void*>(GetProcAddress(library, name)); }
#else
void* open_library() {
  if (void* const library = dlopen("libcuda.so.1", RTLD_NOW)) return library;
  throw std::runtime_error(std::string("NVIDIA's driver did not load: ") + dlerror());
}

void* address_of(void* library, const char* name) { return dlsym(library, name); }
#endif

Driver start_driver() {
  const auto library = open_library();
  const auto find = [&](auto*& function, const char* name) {
    function = reinterpret_cast<decltype(+function)>(address_of(library, name));
    if (function == nullptr) throw std::runtime_error(std::string("NVIDIA's driver has no ") + name);
  };
  Driver found;
  find(found.init, "cuInit");
  find(found.get_device, "cuDeviceGet");
  find(found.retain_primary_context, "cuDevicePrimaryCtxRetain");
  find(found.push_context, "cuCtxPushCurrent_v2");
  find(found.pop_context, "cuCtxPopCurrent_v2");
  find(found.load_module, "cuModuleLoadData");
  find(found.get_function, "cuModuleGetFunction");
  find(found.launch, "cuLaunchKernel");
  find(found.error_name, "cuGetErrorName");
  find(found.error_text, "cuGetErrorString");
  found.check(found.init(0), "start NVIDIA's driver");
  return found;
}

}  // namespace

void Driver::check(Result result, const char* attempt) const {
  if (result == 0) return;
  const char *name = nullptr, *text = nullptr;
  const bool is_known = error_name(result, &name) == 0 && error_text(result, &text) == 0;
  throw std::runtime_error(std::string("qrepack could not ") + attempt + ": " +
                           (is_known ? std::string(name) + ", " + text : "error " + std::to_string(result)));
}

const Driver& driver() {
  static const Driver started = start_driver();
  return started;
}

}  // namespace qrepack::cuda
