#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace qrepack::cpu {

// The instruction sets that this build has and this CPU runs, fastest first.
std::vector<std::string> supported_isas();

const Kernels& kernels_for(const std::string& isa);

}  // namespace qrepack::cpu
