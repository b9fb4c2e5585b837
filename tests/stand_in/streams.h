// The stand-in's streams. This is not a GPU.
//
// Note [Late work and races]
// A copy or a launch joins its stream's queue, and runs only when something that is ordered after it needs it. So a
// reader that does not wait gets stale bytes. torch's operators cannot be put off like that, which would hide a writer
// that does not wait for them. So copies and operators also declare the bytes that they touch, and two accesses that
// no wait orders are reported as a race, whichever of them ran first.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

struct Stream;
using Step = std::function<void()>;
using Graph = std::vector<std::function<void(Stream&)>>;
// For each stream, how many of its steps lie before some moment.
using Clock = std::map<Stream*, size_t>;

struct Access {
  const char* begin;
  size_t bytes;
  bool writes;
  size_t step = 0;
};

struct Stream {
  int device;
  std::deque<Step> queue = {};
  size_t finished = 0;
  Clock clock = {};                  // What its next step comes after.
  std::deque<Access> accesses = {};  // Those that the host has not waited for, oldest first.
  Graph* capture = nullptr;
};

constexpr int kDevices = 2, kHost = kDevices;

// It is never destroyed, because torch frees memory until the process has gone.
struct Machine {
  std::recursive_mutex mutex;
  std::deque<Stream> streams = {{0}, {1}};  // Each device's default stream comes first.
  Clock host;
  std::vector<std::string> faults;
  std::map<std::string, size_t> counts;
};

inline Machine& machine = *new Machine;
inline thread_local int current_device = 0;

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(machine.mutex) {}
};

inline Stream& stream_of(void* handle, int device = current_device) {
  return handle == nullptr ? machine.streams[device] : *static_cast<Stream*>(handle);
}

inline void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, steps] : from) into[stream] = std::max(into[stream], steps);
}

inline void run_until(const Clock& moment) {
  for (const auto& [stream, steps] : moment) {
    while (stream->finished < steps) {
      const Step step = std::move(stream->queue.front());
      stream->queue.pop_front();
      step();
      ++stream->finished;
    }
  }
}

inline bool has_run(const Clock& moment) {
  return std::all_of(moment.begin(), moment.end(), [](auto entry) { return entry.first->finished >= entry.second; });
}

// Only the stream's own steps are asked for. Its waits then run the other streams, each at its place in the queue.
inline Clock end_of(Stream& stream) { return {{&stream, stream.clock[&stream]}}; }

inline void find_races(Stream& stream, const Access& access) {
  for (Stream& other : machine.streams) {
    if (&other == &stream || other.accesses.empty()) continue;
    const size_t ordered = stream.clock[&other];
    for (auto earlier = other.accesses.rbegin(); earlier != other.accesses.rend() && earlier->step > ordered;
         ++earlier) {
      const bool overlaps =
          access.begin < earlier->begin + earlier->bytes && earlier->begin < access.begin + access.bytes;
      if (!overlaps || !(access.writes || earlier->writes)) continue;
      return machine.faults.push_back(std::string("race: a stream ") + (access.writes ? "writes " : "reads ") +
                                      std::to_string(access.bytes) + " bytes without waiting for another's " +
                                      (earlier->writes ? "write" : "read"));
    }
  }
}

inline void enqueue(Stream& stream, Step step, const std::vector<Access>& accesses = {}) {
  if (stream.capture != nullptr) {
    return stream.capture->push_back([=](Stream& replaying) { enqueue(replaying, step, accesses); });
  }
  merge(stream.clock, machine.host);
  stream.queue.push_back(std::move(step));
  const size_t position = ++stream.clock[&stream];
  for (Access access : accesses) {
    find_races(stream, access);
    access.step = position;
    stream.accesses.push_back(access);
  }
}

// What the host does from here on is ordered after `moment`, which has run.
inline void observe(const Clock& moment) {
  merge(machine.host, moment);
  for (const auto& [stream, steps] : moment) {
    while (!stream->accesses.empty() && stream->accesses.front().step <= steps) stream->accesses.pop_front();
  }
}

inline void synchronize(Stream& stream) {
  run_until(end_of(stream));
  observe(stream.clock);
}

// Side streams go first, so that one which should have waited for the default stream overtakes it.
inline void synchronize_device(int device) {
  for (auto stream = machine.streams.rbegin(); stream != machine.streams.rend(); ++stream) {
    if (stream->device == device) synchronize(*stream);
  }
}

}  // namespace stand_in
