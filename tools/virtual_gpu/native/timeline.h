// Vector clocks: what each stream, and the host, is known to come after. Each launch is a tick of its stream.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>
#include <map>
#include <vector>

#include "log.h"

namespace vgpu {

using at::Tensor;

// For each stream, the last of its ticks that is known to be over.
using Clock = std::map<StreamKey, int64_t>;

inline auto& stream_clocks = immortal<std::map<StreamKey, Clock>>();
inline auto& host_clock = immortal<Clock>();

inline thread_local c10::DeviceIndex current_gpu = 0;
inline thread_local int64_t current_stream_ids[kMaxGpus] = {};
inline StreamKey current_stream(int gpu) { return stream_key(gpu, current_stream_ids[gpu]); }

inline void merge(Clock& into, const Clock& from) {
  for (auto [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

struct Launch {
  Operation operation;
  int64_t tick;

  bool is_over(Clock& clock) const { return clock[operation.stream] >= tick; }
  // What the host has waited for comes before all that is launched later, on any stream.
  bool comes_before(Clock& clock) const { return is_over(clock) || is_over(host_clock); }
};

// A copy between pinned memory and a GPU that the host has not yet waited for.
struct PinnedCopy {
  Launch launch;
  Tensor pinned;
  Tensor values;  // of a copy to the host, those that will arrive; of another, what the memory should still hold
  bool to_host;

  char* begin() const { return static_cast<char*>(pinned.data_ptr()); }
  char* end() const { return begin() + pinned.nbytes(); }
  char* value_at(const char* address) const { return static_cast<char*>(values.data_ptr()) + (address - begin()); }

  // The first of the bytes that both copies touch, and their number.
  std::pair<char*, size_t> overlap(const PinnedCopy& other) const {
    char *first = std::max(begin(), other.begin()), *last = std::min(end(), other.end());
    return {first, first < last ? last - first : 0};
  }

  void check_source(const char* first, size_t nbytes) const {
    if (std::memcmp(first, value_at(first), nbytes)) {
      auto& [_, stream, place] = launch.operation;
      log("fault", {"pinned source changed before its copy was known to be over", stream, place});
    }
  }
};

inline auto& pinned_copies = immortal<std::vector<PinnedCopy>>();

// Runs `write`, by which the GPU changes the memory of `copy`. Unfinished copies from there do not blame the host.
template <class Write>
void gpu_writes(const PinnedCopy& copy, Write write) {
  for (auto& reader : pinned_copies)
    if (auto [first, nbytes] = reader.overlap(copy); nbytes && !reader.to_host) reader.check_source(first, nbytes);
  write();
  for (auto& reader : pinned_copies)
    if (auto [first, nbytes] = reader.overlap(copy); nbytes && !reader.to_host)
      std::memcpy(reader.value_at(first), first, nbytes);
}

// `copy` has left `pinned_copies`. What a later copy will overwrite stays unreadable.
inline void finish(const PinnedCopy& copy) {
  gpu_writes(copy, [&] {
    for (auto& later : pinned_copies)
      if (auto [first, nbytes] = later.overlap(copy); nbytes && later.to_host)
        std::memcpy(copy.value_at(first), first, nbytes);
    std::memcpy(copy.begin(), copy.values.data_ptr(), copy.values.nbytes());
  });
}

// The host waits until all of `clock` is over.
inline void host_wait(const Operation& operation, const Clock& clock) {
  std::vector<PinnedCopy> finished, unfinished;  // released after the lock: see Note [The GIL and the lock]
  Lock lock;
  log("sync", operation);
  merge(host_clock, clock);
  for (auto& copy : pinned_copies) (copy.launch.is_over(host_clock) ? finished : unfinished).push_back(std::move(copy));
  pinned_copies.swap(unfinished);
  for (auto& copy : finished)
    if (!copy.to_host) copy.check_source(copy.begin(), copy.pinned.nbytes());
  for (auto& copy : finished)
    if (copy.to_host) finish(copy);
}

inline Clock clock_of(StreamKey stream) {
  Lock lock;
  return stream_clocks[stream];
}

// The host waits for the operation's stream.
inline void host_wait(const Operation& operation) { host_wait(operation, clock_of(operation.stream)); }

}  // namespace vgpu
