// What torch asks of a device: its hooks, and the guard through which it handles streams and events.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace vgpu {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

inline int gpu_of(Device device) { return device.index() < 0 ? current_gpu : device.index(); }
inline StreamKey stream_key(const Stream& stream) { return stream_key(stream.device_index(), stream.id()); }

// An event is a copy of its stream's clock, or null until it is recorded.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  DeviceIndex deviceCount() const noexcept override { return settings.gpus; }
  Device getDevice() const override { return {CUDA, current_gpu}; }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = gpu_of(device); }

  void setDevice(Device device) const override {
    TORCH_CHECK(gpu_of(device) < settings.gpus, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream(device, current_stream_ids[gpu_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }

  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<int64_t> last_id;
    return stream(device, ++last_id);
  }

  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_stream_ids[next.device_index()], next.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock;
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = stream_clocks[stream_key(stream)];
    log("event", {"record", stream_key(stream), kUnknownPlace});
  }

  void block(void* event, const Stream& stream) const override {
    Lock lock;
    merge(stream_clocks[stream_key(stream)], clock_of_event(event));
    log("event", {"wait", stream_key(stream), kUnknownPlace});
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }

  // The slowest possible GPU: nothing is over until the host has waited for it.
  bool queryEvent(void* event) const override { return host_has_passed(clock_of_event(event)); }
  bool queryStream(const Stream& stream) const override { return host_has_passed(clock_of(stream_key(stream))); }

  void synchronizeStream(const Stream& stream) const override {
    host_wait({"Stream.synchronize", stream_key(stream), where()});
  }

  void synchronizeEvent(void* event) const override {
    host_wait({"Event.synchronize", kNoStream, where()}, clock_of_event(event));
  }

  void synchronizeDevice(DeviceIndex) const override {
    host_wait({"cuda.synchronize", kNoStream, where()}, clock_of_all_streams());
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    Lock lock;
    if (Block* block = DeviceAllocator::block_of(pointer)) block->recorded.insert(stream_key(stream));
  }

 private:
  static Stream stream(Device device, int64_t id) { return Stream(Stream::UNSAFE, Device(CUDA, gpu_of(device)), id); }

  static Clock clock_of_event(void* event) {
    Lock lock;
    return event ? *static_cast<Clock*>(event) : Clock();
  }

  static Clock clock_of_all_streams() {
    Lock lock;
    Clock all;
    for (auto& [_, clock] : stream_clocks) merge(all, clock);
    return all;
  }

  static bool host_has_passed(const Clock& clock) {
    Lock lock;
    return std::ranges::all_of(clock, [](auto& entry) { return host_clock[entry.first] >= entry.second; });
  }
};

inline auto& guard = immortal<Guard>();

struct Hooks final : at::CUDAHooksInterface {
  Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return settings.gpus > 0; }
  bool hasCUDA() const override { return isAvailable(); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return settings.gpus; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  DeviceIndex current_device() const override { return current_gpu; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

}  // namespace vgpu
