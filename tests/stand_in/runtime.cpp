// The devices, streams, events and graphs of the CUDA runtime, as far as torch uses them. A call that is not here goes
// to the real runtime, and fails for want of a driver.
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstring>
#include <memory>

#include "streams.h"

using namespace stand_in;

struct CUevent_st {
  Clock own, all;  // Its place in its stream, and everything that is ordered before it.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
  int polls = 0;
};

namespace {

// torch's allocators poll events all the time, and get no for an answer. Only a loop that spins gets this far.
constexpr int kPollsBeforeRunning = 100000;

template <class T, class Value>
cudaError_t give(T* out, Value value) {
  if (out != nullptr) *out = T(value);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return give(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  return device < kDevices ? give(&current_device, device) : cudaErrorInvalidDevice;
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return give(value, 0); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return give(least, 0), give(greatest, -3); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  const Lock lock;
  machine.faults.push_back("torch launched a kernel that the stand-in cannot run");
  return cudaErrorNotSupported;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  size_t free;
  *properties = {};
  std::strcpy(properties->name, "stand-in (not a GPU)");
  properties->major = 9;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  return cudaMemGetInfo(&free, &properties->totalGlobalMem);
}

cudaError_t cudaDeviceSynchronize() {
  const Lock lock;
  synchronize_device(current_device);
  return cudaSuccess;
}

// torch's streams do not block, so none of them is ordered with the default stream by itself.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  const Lock lock;
  return give(handle, &machine.streams.emplace_back(Stream{current_device}));
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  const Lock lock;
  if (stream_of(handle).capture != nullptr) return cudaErrorStreamCaptureUnsupported;
  synchronize(stream_of(handle));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  const Lock lock;
  return has_run(end_of(stream_of(handle))) ? cudaStreamSynchronize(handle) : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  const Lock lock;
  merge(stream_of(handle).clock, event->all);
  enqueue(stream_of(handle), [moment = event->own] { run_until(moment); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, new CUevent_st); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t on, unsigned) {
  return cudaEventRecord(event, on);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Lock lock;
  Stream& stream = stream_of(handle);
  const auto time = std::make_shared<std::chrono::steady_clock::time_point>();
  const bool is_idle = stream.queue.empty();
  enqueue(stream, [=] { *time = std::chrono::steady_clock::now(); });
  // Otherwise an event on a stream that nobody waits for again would hold up torch's pinned allocator for ever.
  if (is_idle) run_until(end_of(stream));
  *event = {end_of(stream), stream.clock, time};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Lock lock;
  run_until(event->own);
  observe(event->all);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock;
  return has_run(event->own) || ++event->polls > kPollsBeforeRunning ? cudaEventSynchronize(event) : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock;
  if (!has_run(start->own) || !has_run(end->own)) return cudaErrorNotReady;
  return give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode) {
  return handle == nullptr ? cudaErrorStreamCaptureUnsupported : give(&stream_of(handle).capture, new Graph);
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  give(graph, stream_of(handle).capture);
  return give(&stream_of(handle).capture, nullptr);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return give(status, stream_of(handle).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  give(id, stream_of(handle).capture);
  give(graph, stream_of(handle).capture);
  return cudaStreamIsCapturing(handle, status);
}

// A graph is its own executable, and is never freed, so that its address stays a unique id.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
  return give(out, graph);
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, reinterpret_cast<Graph*>(graph)->size());
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  const Lock lock;
  for (const auto& node : *reinterpret_cast<Graph*>(graph)) node(stream_of(handle));
  return cudaSuccess;
}

// Brings a stream up to an operator that Python is about to run. `ranges` holds an address, a size and a flag for each
// tensor that it touches. Returns false instead if the stream is being captured.
bool stand_in_reach(int device, void* handle, const size_t* ranges, int count) {
  const Lock lock;
  Stream& stream = stream_of(handle, device);
  if (stream.capture != nullptr) return false;
  std::vector<Access> accesses;
  for (int i = 0; i < count; i += 3)
    accesses.push_back({reinterpret_cast<char*>(ranges[i]), ranges[i + 1], ranges[i + 2] != 0});
  enqueue(stream, [] {}, accesses);
  run_until(end_of(stream));
  return true;
}

void stand_in_capture(void* handle, void (*replay)()) {
  stream_of(handle).capture->push_back([=](Stream&) { replay(); });
}

size_t stand_in_count(const char* name) {
  const Lock lock;
  return machine.counts[name];
}

// The faults since the last call, one a line.
const char* stand_in_take_faults() {
  const Lock lock;
  static std::string text;
  text.clear();
  for (const std::string& fault : machine.faults) text += fault + "\n";
  machine.faults.clear();
  return text.c_str();
}
}
