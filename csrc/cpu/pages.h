#pragma once

#include <vector>

#include "api.h"

namespace qrepack::cpu {

// Backs a buffer that is about to be filled with memory, on several threads. Taking a fault on each fresh page costs
// more than repacking into it. Only a hint: it does nothing where the system has no such request or refuses it.
//
// It does not ask for huge pages. They are faster while the system has free ones at hand. But a virtual machine gives
// those back to its host within seconds, and a load then takes up to twice as long with them as without.
void prefault(Buffer buffer, int threads);

// Fills a buffer from an open file on several threads, if the system has all those bytes in its cache. False for any
// failure, which an ordinary read then explains, and where there is no such request.
bool read_cached(std::intptr_t file, Index offset, Buffer buffer, int threads);

// Has the system start reading the parts of mapped files that are not in its cache.
void read_ahead(const std::vector<Buffer>& buffers);

}  // namespace qrepack::cpu
