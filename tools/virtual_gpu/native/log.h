// The settings, the one lock, and the log that Python drains.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

namespace vgpu {

constexpr int kMaxGpus = 16;

// A stream of one GPU. The default stream has the id 0.
using StreamKey = int64_t;
constexpr StreamKey kNoStream = -1;
inline StreamKey stream_key(int gpu, int64_t id) { return id * kMaxGpus + gpu; }

// An index into the table of source lines that Python keeps.
using Place = int;
constexpr Place kUnknownPlace = 0;

// State that is never destroyed, since tensors are still freed while the process exits.
template <class T>
T& immortal() { return *new T; }

// Note [The GIL and the lock]
// A thread that holds the GIL may ask for the lock, so nothing under the lock may take the GIL. The hooks take it, and
// so may the release of a tensor.
inline auto& state_mutex = immortal<std::recursive_mutex>();
struct Lock {
  std::lock_guard<std::recursive_mutex> held{state_mutex};
};

inline struct {
  int gpus = 1;
  bool dry = false;      // kernels on large tensors are counted, but not run
  bool checking = true;  // accesses are checked for races
} settings;

inline struct {
  Place (*locate)() = nullptr;
  void (*around_random_kernel)(int gpu, bool begins) = nullptr;
  bool (*await_receives)(const void* start, size_t nbytes) = nullptr;  // set while some are unfinished
} hooks;

inline Place where() { return hooks.locate ? hooks.locate() : kUnknownPlace; }

struct Operation {
  std::string name;
  StreamKey stream;
  Place place;

  std::string fields() const { return name + '\t' + std::to_string(stream) + '\t' + std::to_string(place); }
};

inline auto& pending_log = immortal<std::string>();

// One line for `records.drain`. For a race, `other` is the earlier access.
inline void log(const char* kind, const Operation& operation, int64_t nbytes = 0, const Operation* other = nullptr) {
  Lock lock;
  pending_log += std::string(kind) + '\t' + operation.fields() + '\t' + std::to_string(nbytes);
  pending_log += other ? '\t' + other->fields() + '\n' : "\n";
}

inline void open_context(int gpu) {
  static std::atomic<bool> open[kMaxGpus];
  if (!open[gpu].exchange(true)) log("context", {"open", stream_key(gpu, 0), where()});
}

}  // namespace vgpu
