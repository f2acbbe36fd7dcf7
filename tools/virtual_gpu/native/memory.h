// The allocators of device and pinned memory, and the check of each launch for races.
#pragma once

#include <c10/core/Allocator.h>
#include <sys/mman.h>

#include <set>

#include "timeline.h"

namespace vgpu {

constexpr auto CUDA = c10::DeviceType::CUDA;
constexpr size_t kAlignment = 512;
constexpr size_t kMappedFrom = 1 << 16;  // bytes; such a block costs nothing until it is touched
constexpr int kNanByte = 0xFF;           // NaN in every floating-point type

inline void* allocate_aligned(size_t nbytes) {
  return std::aligned_alloc(kAlignment, (nbytes / kAlignment + 1) * kAlignment);
}

// The bytes from a tensor's first element to its last, within its storage.
struct Span {
  size_t start, stop;

  static Span of(const Tensor& tensor) {
    size_t first = tensor.storage_offset(), last = first;
    for (int64_t dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
    return {first * tensor.itemsize(), (last + 1) * tensor.itemsize()};
  }
  bool overlaps(Span other) const { return start < other.stop && other.start < stop; }
  bool contains(Span other) const { return start <= other.start && other.stop <= stop; }
};

struct Access {
  Launch launch;
  Span span;
  bool write;

  // Whatever would race with `earlier` would race with this one too.
  bool supersedes(const Access& earlier) const {
    bool same_stream = launch.operation.stream == earlier.launch.operation.stream;
    return span.contains(earlier.span) && (write || (same_stream && !earlier.write));
  }
};

struct Block {
  void* data;
  size_t nbytes;
  StreamKey stream;              // that it was allocated on
  std::set<StreamKey> recorded;  // by record_stream
  std::vector<Access> accesses;  // that a later one could race with

  void check_and_add(Access access) {
    auto& [name, launch_stream, place] = access.launch.operation;
    std::erase_if(accesses, [](auto& earlier) { return earlier.launch.is_over(host_clock); });
    for (auto& earlier : accesses) {
      bool conflicts = access.span.overlaps(earlier.span) && (access.write || earlier.write);
      if (conflicts && !earlier.launch.comes_before(stream_clocks[launch_stream])) {
        Operation race{(access.write ? "race, write by " : "race, read by ") + name, launch_stream, place};
        log("fault", race, access.span.stop - access.span.start, &earlier.launch.operation);
      }
    }
    std::erase_if(accesses, [&](auto& earlier) { return access.supersedes(earlier); });
    accesses.push_back(std::move(access));
  }
};

// It never uses memory twice, but reports where CUDA's caching allocator could: that one gives a freed block to the
// next allocation on the same stream, without waiting for any other stream but the recorded ones.
struct DeviceAllocator final : c10::Allocator {
  static inline int64_t allocated = 0, peak = 0;
  static inline auto& uses_of_freed = immortal<std::map<StreamKey, std::vector<Launch>>>();  // by the blocks' stream

  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device(CUDA, current_gpu);
    if (!nbytes) return {nullptr, device};
    open_context(current_gpu);
    auto* block = new Block{fresh_memory(nbytes), nbytes, current_stream(current_gpu), {}, {}};
    Lock lock;
    peak = std::max(peak, allocated += nbytes);
    if (settings.checking) check_reuse(*block);
    return {block->data, block, release, device};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }

  static Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(release); }

 private:
  static void* fresh_memory(size_t nbytes) {
    bool mapped = nbytes >= kMappedFrom;
    void* data = mapped ? mmap(0, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                        : allocate_aligned(nbytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data && data != MAP_FAILED, "CUDA out of memory: ", nbytes, " bytes");
    if (!settings.dry) std::memset(data, kNanByte, nbytes);
    else if (!mapped) std::memset(data, 0, nbytes);
    return data;
  }

  static void check_reuse(Block& block) {
    Clock& clock = stream_clocks[block.stream];
    for (auto& use : std::exchange(uses_of_freed[block.stream], {})) {
      if (!use.comes_before(clock))
        log("fault", {"freed while another stream uses it", block.stream, kUnknownPlace}, block.nbytes, &use.operation);
    }
    Launch previous_owner{{"the memory's previous owner", block.stream, kUnknownPlace}, clock[block.stream]};
    block.accesses.push_back({previous_owner, {0, block.nbytes}, true});
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (block->nbytes >= kMappedFrom) munmap(block->data, block->nbytes);
    else std::free(block->data);
    Lock lock;
    allocated -= block->nbytes;
    Clock awaited = stream_clocks[block->stream];
    for (auto stream : block->recorded) merge(awaited, stream_clocks[stream]);
    for (auto& access : block->accesses) {
      if (!access.launch.comes_before(awaited)) uses_of_freed[block->stream].push_back(access.launch);
    }
  }
};

struct PinnedAllocator final : c10::Allocator {
  static inline auto& ranges = immortal<std::map<const char*, size_t>>();

  c10::DataPtr allocate(size_t nbytes) override {
    void* data = allocate_aligned(nbytes);
    pin(data, nbytes);
    return {data, data, [](void* data) { pin(data, 0), std::free(data); }, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }

  // With no bytes it unpins.
  static void pin(const void* data, size_t nbytes) {
    Lock lock;
    if (nbytes) ranges[static_cast<const char*>(data)] = nbytes;
    else ranges.erase(static_cast<const char*>(data));
  }

  static bool is_pinned(const void* data) {
    Lock lock;
    auto after = ranges.upper_bound(static_cast<const char*>(data));
    return after != ranges.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
};

inline auto& device_allocator = immortal<DeviceAllocator>();
inline auto& pinned_allocator = immortal<PinnedAllocator>();

struct Operand {
  Tensor tensor;
  bool write;
};

// Logs a kernel or a collective, and checks its operands against earlier accesses.
inline Launch launch(const char* kind, const Operation& operation, const std::vector<Operand>& operands) {
  Lock lock;
  Launch launched{operation, ++stream_clocks[operation.stream][operation.stream]};
  int64_t nbytes = 0;
  for (auto& [tensor, write] : operands) {
    nbytes += tensor.nbytes();
    if (!settings.checking || !tensor.numel()) continue;
    if (Block* block = DeviceAllocator::block_of(tensor.storage().data_ptr()))
      block->check_and_add({launched, Span::of(tensor), write});
  }
  log(kind, operation, nbytes);
  return launched;
}

}  // namespace vgpu
