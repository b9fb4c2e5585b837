#include "cpu/pages.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>

#include "cpu/parallel.h"
#endif

namespace qrepack::cpu {

#if defined(__linux__)
namespace {

const Index page = sysconf(_SC_PAGESIZE);
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14. Older headers lack the name.

bool is_resident(std::intptr_t address) {
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(address - address % page), 1, &state) == 0 && (state & 1);
}

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return double(now.tv_sec) + double(now.tv_nsec) * 1e-9;
}

void advise(std::intptr_t begin, std::intptr_t end, int advice) {
  madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

// Note [Huge pages]
// A huge page is usually backed ten times faster than the same bytes in small ones. But it is several times slower if
// the kernel has to compact memory for it, or if a virtual machine has returned its free huge pages to the host.
// Nothing tells of either beforehand, so each is timed. A slow one is followed by a pause of small pages, which grows
// if that happens again. Threads share what they find, so it is atomic, but a lost update does no harm.
class PageSizes {
 public:
  bool next_is_huge() { return small_left_ <= 0 || small_left_-- <= 0; }

  void record(bool is_huge, double seconds) {
    if (!is_huge) {
      small_seconds_ = seconds;
    } else if (small_seconds_ > 0 && seconds > kTolerance * small_seconds_) {
      small_left_ = pause_.load();
      pause_ = lesser(4 * pause_, kLongestPause);
    } else {
      pause_ = ceil_div(pause_, 2);
    }
  }

 private:
  static constexpr Index kLongestPause = 64;
  static constexpr double kTolerance = 1.5;  // Where the system ignores the advice, both sizes take about as long.

  std::atomic<Index> small_left_{1}, pause_{1};  // These count units of kHugePage bytes.
  std::atomic<double> small_seconds_{0};
};

PageSizes page_sizes;

// Backs a range of memory, a huge page's bytes at a time. Each thread takes the next ones that are left, since their
// times differ a hundredfold.
class Backing {
 public:
  Backing(std::intptr_t begin, std::intptr_t end) : begin_(begin), end_(end), next_(begin - begin % kHugePage) {}

  // Advice outlasts the buffer, and should not deny huge pages to what the allocator puts there later.
  ~Backing() {
    if (has_paused_) advise(round_up(begin_, kHugePage), end_ - end_ % kHugePage, MADV_HUGEPAGE);
  }

  void work() {
    for (std::intptr_t start; (start = next_.fetch_add(kHugePage)) < end_;) {
      const std::intptr_t begin = std::max(start, begin_), end = std::min(start + kHugePage, end_);
      // No huge page reaches past the range, so freeing the range frees them all.
      end - begin == kHugePage ? back_timed(begin) : advise(begin, end, kPopulateWrite);
    }
  }

 private:
  void back_timed(std::intptr_t begin) {
    // Advice waits for every other thread's request, so it is given for all the rest at once.
    const bool is_huge = page_sizes.next_is_huge();
    if (is_advised_.exchange(is_huge) != is_huge) {
      advise(begin, end_ - end_ % kHugePage, is_huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
      if (!is_huge) has_paused_ = true;
    }
    const double start = thread_seconds();
    advise(begin, begin + kHugePage, kPopulateWrite);
    page_sizes.record(is_huge, thread_seconds() - start);
  }

  const std::intptr_t begin_, end_;
  std::atomic<std::intptr_t> next_;
  std::atomic<bool> is_advised_{false}, has_paused_{false};
};

}  // namespace
#endif

void prefault([[maybe_unused]] Buffer buffer, [[maybe_unused]] int threads) {
#if defined(__linux__)
  const auto address = reinterpret_cast<std::intptr_t>(buffer.data);
  const std::intptr_t begin = round_up(address, page), end = (address + buffer.bytes) / page * page;
  static const int mode = getenv("QP") ? atoi(getenv("QP")) : 1;  // EXPERIMENT
  if (mode == 0 || begin >= end || is_backed(buffer)) return;
  if (mode == 1)
    return parallel_for((end - begin) / page, end - begin, threads,
                        [&](Index a, Index b) { advise(begin + a * page, begin + b * page, kPopulateWrite); });
  Backing backing(begin, end);
  parallel_for(ceil_div(end - begin, kHugePage), end - begin, threads, [&](Index, Index) { backing.work(); });
#endif
}

bool is_backed([[maybe_unused]] Buffer buffer) {
#if defined(__linux__)
  return is_resident(reinterpret_cast<std::intptr_t>(buffer.data) + buffer.bytes / 2);
#else
  return false;
#endif
}

bool read_cached([[maybe_unused]] int file, [[maybe_unused]] Index offset, [[maybe_unused]] Buffer buffer,
                 [[maybe_unused]] int threads) {
#if defined(RWF_NOWAIT)
  std::atomic<bool> is_whole{true};
  parallel_for(buffer.bytes, buffer.bytes, threads, [&](Index begin, Index end) {
    while (begin < end && is_whole) {
      const iovec place{buffer.data + begin, size_t(end - begin)};
      const Index count = preadv2(file, &place, 1, offset + begin, RWF_NOWAIT);
      if (count <= 0) is_whole = false;
      begin += count;
    }
  });
  return is_whole;
#else
  return false;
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
