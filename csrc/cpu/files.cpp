#include "cpu/files.h"

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#endif

namespace qrepack::cpu {

int read_at(FilePlace place, Buffer buffer) {
  for (Index done = 0; done < buffer.bytes;) {
    const Index offset = place.offset + done, wanted = lesser(buffer.bytes - done, Index{1} << 30);
#if defined(_WIN32)
    OVERLAPPED position = {};
    position.Offset = DWORD(offset), position.OffsetHigh = DWORD(offset >> 32);
    DWORD count = 0;
    if (!ReadFile(reinterpret_cast<HANDLE>(place.file), buffer.data + done, DWORD(wanted), &count, &position)) {
      return GetLastError() == ERROR_HANDLE_EOF ? kEndOfFile : int(GetLastError());
    }
#else
    const Index count = pread(int(place.file), buffer.data + done, size_t(wanted), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return errno;
#endif
    if (count == 0) return kEndOfFile;
    done += count;
  }
  return 0;
}

bool read_if_cached([[maybe_unused]] FilePlace place, [[maybe_unused]] Buffer buffer) {
#if defined(RWF_NOWAIT)
  const iovec memory{buffer.data, size_t(buffer.bytes)};
  return preadv2(int(place.file), &memory, 1, place.offset, RWF_NOWAIT) == buffer.bytes;
#else
  return false;
#endif
}

void start_reading([[maybe_unused]] FilePlace place, [[maybe_unused]] Index bytes) {
#if defined(__linux__)
  // Linux cuts a request short at the disk's read-ahead size, which is 128 kB by default.
  constexpr Index kStep = 128 << 10;
  for (Index done = 0; done < bytes; done += kStep) {
    posix_fadvise(int(place.file), place.offset + done, lesser(kStep, bytes - done), POSIX_FADV_WILLNEED);
  }
#endif
}

}  // namespace qrepack::cpu
