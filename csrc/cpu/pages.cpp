#include "cpu/pages.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "cpu/parallel.h"
#endif

namespace qrepack::cpu {

#if defined(__linux__)
namespace {

const Index page = sysconf(_SC_PAGESIZE);

bool is_resident(std::intptr_t address) {
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(address - address % page), 1, &state) == 0 && (state & 1);
}

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return double(now.tv_sec) + double(now.tv_nsec) * 1e-9;
}

// Backs whole units of memory, and returns the time that one of them took.
double populate(std::intptr_t begin, std::intptr_t end, Index unit, int threads) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14. Older headers lack the name.
  double seconds = 0;
  if (begin >= end) return seconds;
  parallel_for((end - begin) / unit, end - begin, threads, [&](Index first, Index last) {
    const double start = thread_seconds();
    madvise(reinterpret_cast<void*>(begin + first * unit), (last - first) * unit, kPopulateWrite);
    if (first == 0) seconds = (thread_seconds() - start) / double(last);
  });
  return seconds;
}

// Note [Huge pages]
// A huge page is usually backed several times faster than the same bytes in small ones. But it is several times slower
// if the kernel has to compact memory for it, or if a virtual machine has returned its free huge pages to the host.
// Nothing tells of either beforehand, so they are timed. Runs of huge pages double while they keep up with small ones,
// and one that does not is followed by a pause of small pages, which grows if that happens again.
class PageSizes {
 public:
  static constexpr Index kHuge = 2 << 20;

  // Takes multiples of kHuge.
  void back(std::intptr_t begin, std::intptr_t end, int threads) {
    while (begin < end) {
      const Index bytes = lesser(left_, end - begin);
      if (is_huge_) madvise(reinterpret_cast<void*>(begin), bytes, MADV_HUGEPAGE);
      const double seconds = populate(begin, begin + bytes, kHuge, threads);
      begin += bytes, left_ -= bytes;
      if (!is_huge_) small_seconds_ = seconds;
      if (seconds > kTolerance * small_seconds_) {
        is_huge_ = false;
        left_ = pause_ = lesser(4 * pause_, kLongestRun);
      } else if (left_ == 0) {
        if (is_huge_) pause_ = kHuge;
        left_ = run_ = is_huge_ ? lesser(2 * run_, kLongestRun) : kHuge;
        is_huge_ = true;
      }
    }
  }

 private:
  static constexpr Index kLongestRun = 128 << 20;
  static constexpr double kTolerance = 1.5;  // Where the system ignores the advice, both sizes take about as long.

  bool is_huge_ = false;
  Index run_ = kHuge, pause_ = kHuge, left_ = kHuge;  // In bytes.
  double small_seconds_ = 0;
};

}  // namespace
#endif

void prefault([[maybe_unused]] Buffer buffer, [[maybe_unused]] int threads) {
#if defined(__linux__)
  const auto address = reinterpret_cast<std::intptr_t>(buffer.data);
  const std::intptr_t begin = round_up(address, page), end = (address + buffer.bytes) / page * page;
  // Memory that the allocator reuses is backed already.
  if (begin >= end || is_resident(address + buffer.bytes / 2)) return;

  // No huge page reaches past the buffer, so freeing the buffer frees them all.
  const std::intptr_t huge_begin = lesser(round_up(begin, PageSizes::kHuge), end);
  const std::intptr_t huge_end = end - (end - huge_begin) % PageSizes::kHuge;
  thread_local PageSizes sizes;
  populate(begin, huge_begin, page, threads);
  sizes.back(huge_begin, huge_end, threads);
  populate(huge_end, end, page, threads);
#endif
}

void read_ahead(const std::vector<Buffer>& buffers) {
  for (const Buffer buffer : buffers) {
#if defined(__linux__)
    // Linux cuts a request short at the disk's read-ahead size, which is 128 kB by default.
    constexpr std::intptr_t kStep = 128 << 10;
    const auto begin = reinterpret_cast<std::intptr_t>(buffer.data), end = begin + buffer.bytes;
    // Asking for pages that are cached already slows a warm load by a tenth.
    if (is_resident(begin + buffer.bytes / 2) && is_resident(end - 1)) continue;
    for (std::intptr_t address = begin - begin % page; address < end; address += kStep) {
      madvise(reinterpret_cast<void*>(address), lesser(kStep, end - address), MADV_WILLNEED);
    }
#else
    constexpr Index kSmallestPage = 4096;
    const volatile Byte* data = buffer.data;
    for (Index offset = 0; offset < buffer.bytes; offset += kSmallestPage) static_cast<void>(Byte{data[offset]});
#endif
  }
}

}  // namespace qrepack::cpu
