#include "cpu/pages.h"

#include <atomic>

#include "cpu/files.h"
#include "cpu/parallel.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace qrepack::cpu {

constexpr Index kPiece = 256 << 10;

#if defined(__linux__)
namespace {

const Index page = sysconf(_SC_PAGESIZE);
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, from Linux 5.14. Older headers lack the name.

bool is_resident(std::intptr_t address) {
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(address - address % page), 1, &state) == 0 && (state & 1);
}

}  // namespace
#endif

void prefault([[maybe_unused]] Buffer buffer, [[maybe_unused]] int threads) {
#if defined(__linux__)
  const auto address = reinterpret_cast<std::intptr_t>(buffer.data);
  const std::intptr_t begin = round_up(address, page), end = (address + buffer.bytes) / page * page;
  if (begin >= end || is_resident(address + buffer.bytes / 2)) return;  // The allocator has reused the memory.
  parallel_for((end - begin) / page, end - begin, threads, [&](Index first, Index last) {
    madvise(reinterpret_cast<void*>(begin + first * page), (last - first) * page, kPopulateWrite);
  });
#endif
}

bool read_cached(std::intptr_t file, Index offset, Buffer buffer, int threads) {
  std::atomic<bool> is_whole{true};
  parallel_for(ceil_div(buffer.bytes, kPiece), buffer.bytes, threads, [&](Index first, Index last) {
    for (Index begin = first * kPiece; begin < lesser(last * kPiece, buffer.bytes) && is_whole; begin += kPiece) {
      if (!read_if_cached({file, offset + begin}, {buffer.data + begin, lesser(kPiece, buffer.bytes - begin)}))
        is_whole = false;
    }
  });
  return is_whole;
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
