#pragma once

#include <string>

#include "kernels.h"

namespace qrepack::cuda {

// Whether this build has the kernels.
extern const bool kIsBuilt;

// Why the kernels cannot run on a device, or an empty string if they can. Leaves that device current.
std::string why_unavailable(int device);

// Their launches leave `Launch::device` current, and never synchronise.
const Kernels& kernels();

}  // namespace qrepack::cuda
