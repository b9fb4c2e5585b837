#include "cpu/pages.h"

#if defined(__linux__)
#include <sys/mman.h>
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

}  // namespace
#endif

void prefault([[maybe_unused]] Buffer buffer, [[maybe_unused]] int threads) {
#if defined(__linux__)
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14. Older headers lack the name.
  const auto address = reinterpret_cast<std::intptr_t>(buffer.data);
  const Index first = ceil_div(address, page), pages = (address + buffer.bytes) / page - first;
  const auto at = [&](Index index) { return reinterpret_cast<void*>((first + index) * page); };

  // Memory that the allocator reuses is backed already.
  if (pages <= 0 || is_resident(address + buffer.bytes / 2)) return;
  parallel_for(pages, buffer.bytes, threads,
               [&](Index begin, Index end) { madvise(at(begin), (end - begin) * page, kPopulateWrite); });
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
