// The few calls of the CUDA driver that launching needs. They are looked up at run time, so the module needs neither
// CUDA's headers to build nor a driver to load.
#pragma once

namespace qrepack::cuda {

struct Driver {
  using Result = int;    // CUresult
  using Handle = void*;  // A context, a module, a function or a stream.

  Result (*init)(unsigned flags);
  Result (*get_device)(int* device, int ordinal);
  Result (*retain_primary_context)(Handle* context, int device);
  Result (*push_context)(Handle context);
  Result (*pop_context)(Handle* context);
  Result (*load_module)(Handle* module, const void* image);
  Result (*get_function)(Handle* function, Handle module, const char* name);
  Result (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, Handle stream, void** arguments,
                   void** extra);
  Result (*error_name)(Result result, const char** name);
  Result (*error_text)(Result result, const char** text);

  // Throws std::runtime_error, in the driver's own words, unless the result is a success.
  void check(Result result, const char* attempt) const;
};

// Opens and starts the driver on the first call. Throws std::runtime_error if that fails.
const Driver& driver();

}  // namespace qrepack::cuda
