// Stands in for runtime.cpp in a build without nvcc.
#include <stdexcept>

#include "cuda/runtime.h"

namespace qrepack::cuda {

const bool kIsBuilt = false;

std::string why_unavailable(int) { return "qrepack was built without nvcc"; }

const Kernels& kernels() { throw std::runtime_error(why_unavailable(0)); }

}  // namespace qrepack::cuda
