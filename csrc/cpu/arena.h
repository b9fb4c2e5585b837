// Note [The arena of a load]
// A buffer from the ordinary allocator starts and ends in the middle of a huge page, and those two ends, in small
// pages, take longer to back than all the rest. An arena lays its buffers end to end, so that they share huge pages.
// Each buffer still goes back to the system on its own, and nothing is reused. The huge pages at its ends are split
// for that. Where they cannot be, as while a forked child shares them, Linux takes them back once memory runs short.
#pragma once

#include <memory>

#include "api.h"

namespace qrepack::cpu {

// Owns one buffer of an arena, which it may outlive.
class Allocation {
 public:
  explicit Allocation(Buffer buffer) : buffer_(buffer) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  Buffer buffer() const { return buffer_; }

 private:
  Buffer buffer_;
};

// For one thread at a time.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Gives memory that is backed, or null if the system refuses or is not Linux.
  std::unique_ptr<Allocation> allocate(Index bytes, int threads);

 private:
  // What is left of the current mapping, and the end of its part that is backed.
  [[maybe_unused]] std::intptr_t next_ = 0, end_ = 0, backed_ = 0;
  [[maybe_unused]] Index given_ = 0;  // In bytes.
};

}  // namespace qrepack::cpu
