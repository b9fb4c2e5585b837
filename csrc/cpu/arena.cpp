#include "cpu/arena.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "cpu/pages.h"
#endif

namespace qrepack::cpu {

#if defined(__linux__)
namespace {

const Index page = sysconf(_SC_PAGESIZE);
constexpr Index kMappingBytes = 128 << 20;
constexpr Index kMaxBytes = Index{1} << 56;

void release(std::intptr_t begin, std::intptr_t end) {
  if (begin >= end) return;
  // Linux keeps all of a huge page of which only a part is unmapped, until memory runs short. This advice splits it.
  constexpr int kCold = 20;  // MADV_COLD, from Linux 5.4.
  madvise(reinterpret_cast<void*>(begin), page, kCold);
  madvise(reinterpret_cast<void*>(end - page), page, kCold);
  // A process that has as many mappings as Linux allows cannot cut a hole into one, but can still give up its pages.
  void* const start = reinterpret_cast<void*>(begin);
  if (munmap(start, end - begin) != 0) madvise(start, end - begin, MADV_DONTNEED);
}

}  // namespace

Allocation::~Allocation() {
  const auto begin = reinterpret_cast<std::intptr_t>(buffer_.data);
  release(begin, begin + round_up(buffer_.bytes, page));
}

Arena::~Arena() { release(next_, end_); }

std::unique_ptr<Allocation> Arena::allocate(Index bytes, int threads) {
  if (bytes <= 0 || bytes > kMaxBytes) return nullptr;
  const Index size = round_up(bytes, page);
  if (size > end_ - next_) {
    const Index wanted = std::max(round_up(size, kHugePage), kMappingBytes);
    void* const mapping = mmap(nullptr, wanted + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    release(next_, end_);
    const auto start = reinterpret_cast<std::intptr_t>(mapping);
    backed_ = next_ = round_up(start, kHugePage);
    end_ = next_ + wanted;
    release(start, next_);
    release(end_, start + wanted + kHugePage);
  }
  auto allocation = std::make_unique<Allocation>(Buffer{reinterpret_cast<Byte*>(next_), bytes});
  next_ += size;
  given_ += size;
  if (next_ > backed_) {
    // A few pages more keep every thread busy. They are a small share of the whole, since they may stay unused.
    const Index spare = std::min(given_ / 8, threads * 4 * kHugePage);
    const std::intptr_t goal = std::min<Index>(round_up(next_ + spare, kHugePage), end_);
    prefault({reinterpret_cast<Byte*>(backed_), goal - backed_}, threads);
    backed_ = goal;
  }
  return allocation;
}
#else
Allocation::~Allocation() = default;
Arena::~Arena() = default;
std::unique_ptr<Allocation> Arena::allocate(Index, int) { return nullptr; }
#endif

}  // namespace qrepack::cpu
