#include "cpu/pages.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>

#include "cpu/parallel.h"
#endif

namespace qrepack::cpu {

void prefault([[maybe_unused]] Buffer buffer, [[maybe_unused]] int threads) {
#if defined(__linux__)
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14. Older headers lack the name.
  static const Index page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<std::intptr_t>(buffer.data);
  const Index first = ceil_div(address, page), pages = (address + buffer.bytes) / page - first;
  const auto at = [&](Index index) { return reinterpret_cast<void*>((first + index) * page); };

  // Memory that the allocator reuses is backed already.
  unsigned char resident = 0;
  if (pages <= 0 || (mincore(at(pages / 2), 1, &resident) == 0 && (resident & 1))) return;
  parallel_for(pages, buffer.bytes, threads,
               [&](Index begin, Index end) { madvise(at(begin), (end - begin) * page, kPopulateWrite); });
#endif
}

}  // namespace qrepack::cpu
