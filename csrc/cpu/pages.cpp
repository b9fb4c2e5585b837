#include "cpu/pages.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace qrepack::cpu {

void prefer_huge_pages([[maybe_unused]] Buffer buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (buffer.bytes <= 0) return;
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.data);
  const std::uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + buffer.bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace qrepack::cpu
