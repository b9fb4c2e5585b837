// The memory calls of the CUDA runtime, over host memory, with limits.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "streams.h"

using namespace stand_in;

namespace {

struct Block {
  size_t bytes;
  int place;  // A device, or kHost for pinned memory.
};

auto& blocks = *new std::map<const char*, Block>;
size_t limits[] = {size_t{8} << 30, size_t{8} << 30, size_t{4} << 30}, used[kDevices + 1];

// Null for pageable memory.
const Block* block_at(const void* pointer) {
  const auto address = static_cast<const char*>(pointer);
  auto found = blocks.upper_bound(address);
  if (found == blocks.begin()) return nullptr;
  --found;
  return address < found->first + found->second.bytes ? &found->second : nullptr;
}

bool fits(size_t bytes, int place) { return used[place] + bytes <= limits[place]; }

cudaError_t add(const void* pointer, size_t bytes, int place) {
  blocks[static_cast<const char*>(pointer)] = {bytes, place};
  used[place] += bytes;
  return cudaSuccess;
}

cudaError_t allocate(void** pointer, size_t bytes, int place) {
  const Lock lock;
  if (!fits(bytes, place) || posix_memalign(pointer, 4096, bytes) != 0) return cudaErrorMemoryAllocation;
  if (place != kHost) std::memset(*pointer, 0xFF, bytes);  // Every float type reads this as NaN.
  return add(*pointer, bytes, place);
}

// Like the real calls that free or unpin, it waits for the device.
cudaError_t forget(const void* pointer) {
  const Lock lock;
  const auto node = blocks.extract(static_cast<const char*>(pointer));
  if (!node) return pointer == nullptr ? cudaSuccess : cudaErrorInvalidValue;
  for (int device = 0; device < kDevices; ++device) synchronize_device(device);
  used[node.mapped().place] -= node.mapped().bytes;
  return cudaSuccess;
}

std::string name_of(const Block* block) {
  return block == nullptr || block->place == kHost ? "cpu" : "cuda:" + std::to_string(block->place);
}

}  // namespace

extern "C" {

// Leaves `bytes` more to allocate, and returns how many there were.
size_t stand_in_leave(int place, size_t bytes) {
  const Lock lock;
  return std::exchange(limits[place], used[place] + bytes) - used[place];
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, current_device); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return allocate(pointer, bytes, kHost); }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaHostUnregister(void* pointer) { return forget(pointer); }

cudaError_t cudaFree(void* pointer) {
  const cudaError_t result = forget(pointer);
  if (result == cudaSuccess) std::free(pointer);
  return result;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  const Lock lock;
  if (block_at(pointer) || block_at(static_cast<char*>(pointer) + bytes - 1))
    return cudaErrorHostMemoryAlreadyRegistered;
  return fits(bytes, kHost) ? add(pointer, bytes, kHost) : cudaErrorMemoryAllocation;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Lock lock;
  *total = limits[current_device];
  *free = *total - used[current_device];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Lock lock;
  *attributes = {};
  if (const Block* block = block_at(pointer)) {
    attributes->type = block->place == kHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = block->place % kDevices;
  }
  return cudaSuccess;
}

// Pageable memory is read during the call, and written before it returns. Everything else is left for later.
cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  const Lock lock;
  Stream& stream = stream_of(handle);
  const Block *from = block_at(source), *to = block_at(target);
  if (stream.capture != nullptr && !(from && to)) return cudaErrorStreamCaptureUnsupported;
  machine.counts[name_of(from) + " " + name_of(to)] += bytes;
  const Access read{static_cast<const char*>(source), bytes, false}, write{static_cast<char*>(target), bytes, true};
  if (from == nullptr) {
    enqueue(stream, [=, staged = std::string(read.begin, bytes)] { staged.copy(static_cast<char*>(target), bytes); },
            {write});
  } else {
    enqueue(stream, [=] { std::memmove(target, source, bytes); }, {read, write});
  }
  if (to == nullptr) synchronize(stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  const Lock lock;
  enqueue(stream_of(stream), [=] { std::memset(target, value, bytes); }, {{static_cast<char*>(target), bytes, true}});
  return cudaSuccess;
}
}
