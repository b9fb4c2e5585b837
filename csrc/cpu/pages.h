#pragma once

#include <vector>

#include "api.h"

namespace qrepack::cpu {

constexpr Index kHugePage = 2 << 20;

// Backs a buffer that is about to be filled with memory, on several threads, and with huge pages while they are
// faster. Taking a fault on each fresh page costs more than repacking into it. Only a hint: it does nothing where
// the system has no such request or refuses it.
void prefault(Buffer buffer, int threads);

// Whether a buffer seems to have memory already, as one that an allocator reuses does. False where nothing tells.
bool is_backed(Buffer buffer);

// Fills a buffer from an open file on several threads, if the system has all those bytes in its cache. False for any
// failure, which an ordinary read then explains, and where there is no such request.
bool read_cached(int file, Index offset, Buffer buffer, int threads);

// Has the system start reading the parts of mapped files that are not in its cache.
void read_ahead(const std::vector<Buffer>& buffers);

}  // namespace qrepack::cpu
