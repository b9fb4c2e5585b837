#pragma once

#include <vector>

#include "api.h"

namespace qrepack::cpu {

// Backs a buffer that is about to be filled with memory, in a few requests per thread, and with huge pages while they
// are faster. Taking a fault on each fresh page costs more than repacking into it. Only a hint: it does nothing where
// the system has no such request or refuses it.
void prefault(Buffer buffer, int threads);

// Has the system start reading the parts of mapped files that are not in its cache.
void read_ahead(const std::vector<Buffer>& buffers);

}  // namespace qrepack::cpu
