#pragma once

#include <string>

#include "kernels.h"

namespace qrepack::cuda {

// Whether this build has the kernels.
extern const bool kIsBuilt;

// Why the kernels cannot run on a device, or an empty string if they can. The first call loads them.
std::string why_unavailable(int device);

// Their launches leave the current device as it was, and never synchronise once the kernels are loaded.
const Kernels& kernels();

}  // namespace qrepack::cuda
