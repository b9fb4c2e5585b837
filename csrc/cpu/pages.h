#pragma once

#include <vector>

#include "api.h"

namespace qrepack::cpu {

// Backs a buffer that is about to be filled with memory, in one request per thread. Taking a fault on each fresh page
// costs more than repacking into it. Only a hint: it does nothing where the system has no such request or refuses it.
//
// Huge pages are not asked for. They were faster at best, but slower than small ones in a virtual machine that returns
// its free memory to the host, and the kernel may stall to compact memory for them.
void prefault(Buffer buffer, int threads);

// Has the system start reading the parts of mapped files that are not in its cache.
void read_ahead(const std::vector<Buffer>& buffers);

}  // namespace qrepack::cpu
