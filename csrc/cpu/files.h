// Reads a file at any position, from any number of threads.
#pragma once

#include "api.h"

namespace qrepack::cpu {

struct FilePlace {
  std::intptr_t file;  // A descriptor, or on Windows a handle.
  Index offset;

  FilePlace after(Index bytes) const { return {file, offset + bytes}; }
};

constexpr int kEndOfFile = -1;

// Fills a buffer. Returns 0, kEndOfFile, or the system's number for the error.
int read_at(FilePlace place, Buffer buffer);

// The same, unless it would have to wait for the disk. False for any failure, and where there is no such request.
bool read_if_cached(FilePlace place, Buffer buffer);

// Has the system start reading some bytes into its cache. It is only a hint.
void start_reading(FilePlace place, Index bytes);

}  // namespace qrepack::cpu
