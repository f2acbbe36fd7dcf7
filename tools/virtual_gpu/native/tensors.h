// Making, aliasing and copying GPU tensors: the operators that have no CPU kernel to stand in for them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "device.h"

namespace vgpu {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IntArrayRef;
using std::optional;

constexpr int64_t kLargeNumel = 1 << 14;
inline bool is_skipped(const Tensor& tensor) { return settings.dry && tensor.numel() > kLargeNumel; }

// Within a kernel, autograd, autocast and Python's dispatch modes have had their turn.
struct BelowAutograd {
  c10::impl::ExcludeDispatchKeyGuard excluded{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
};

inline void await_receives(const Tensor& tensor) {
  auto* await = hooks.await_receives;
  if (!await) return;
  auto [start, stop] = Span::of(tensor);
  bool arrived = await(static_cast<const char*>(tensor.storage().data()) + start, stop - start);
  TORCH_CHECK_WITH(DistBackendError, arrived, "NCCL error: remote process exited or there was a network error");
}

// The same memory as a CPU tensor. Aliases that are given one `storage` are seen to overlap.
inline Tensor cpu_alias(const Tensor& tensor, c10::Storage& storage) {
  if (!tensor.numel()) return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  TORCH_CHECK(tensor.storage().nbytes(), "CUDA error: an illegal memory access was encountered (a freed storage)");
  await_receives(tensor);
  if (!storage) {
    c10::DataPtr memory(const_cast<void*>(tensor.storage().data()), Device(c10::kCPU));
    storage = c10::Storage({}, tensor.storage().nbytes(), std::move(memory));
  }
  auto alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline Tensor on_cpu(const Tensor& tensor) {
  c10::Storage storage;
  return tensor.is_cuda() ? cpu_alias(tensor, storage) : tensor;
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<c10::ScalarType> dtype,
                            optional<c10::Layout>, optional<Device> device, optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on(device.value_or(Device(CUDA)));
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

inline Tensor empty(IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<Device> device,
                    optional<bool> pinned, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on(device.value_or(Device(CUDA)));
  return at::detail::empty_generic(
      sizes, &device_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}

// Until the host has waited for it, a copy's pinned target is NaN and its pinned source must not change.
inline void leave_unfinished(const Launch& launched, Tensor& target, const Tensor& source, bool to_host) {
  const Tensor& pinned = to_host ? target : source;
  Tensor values = at::detail::empty_cpu(pinned.sizes(), pinned.scalar_type());
  Tensor seen = to_host ? values.copy_(source) : Tensor(at::detail::empty_cpu(pinned.sizes(), pinned.scalar_type()));
  PinnedCopy copy{launched, pinned.alias(), values, to_host};
  {
    Lock lock;
    if (!to_host)
      for (auto* each : {&values, &seen}) std::memcpy(each->data_ptr(), copy.begin(), pinned.nbytes());
    for (auto& earlier : pinned_copies) {
      auto [first, nbytes] = earlier.overlap(copy);
      if (!nbytes || !(to_host || earlier.to_host)) continue;
      auto& [name, stream, place] = launched.operation;
      if (!earlier.launch.comes_before(stream_clocks[stream])) {
        log("fault", {"race on pinned memory, by " + name, stream, place}, nbytes, &earlier.launch.operation);
      } else if (!to_host) {  // the GPU sees what the host cannot see yet
        std::memcpy(static_cast<char*>(seen.data_ptr()) + (first - copy.begin()), earlier.value_at(first), nbytes);
      }
    }
    if (to_host) gpu_writes(copy, [&] { std::memset(copy.begin(), kNanByte, pinned.nbytes()); });
    pinned_copies.push_back(std::move(copy));
  }
  if (!to_host) target.copy_(seen);
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel() || to.is_same(from) || to.is_meta()) return to;
  TORCH_CHECK(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  BelowAutograd below;
  bool to_host = !to.is_cuda(), crosses = to_host || !from.is_cuda();
  std::vector<Operand> operands;
  if (from.is_cuda()) operands.push_back({from, false});
  if (to.is_cuda()) operands.push_back({to, true});
  const char* name = to_host ? "copy_ to host" : crosses ? "copy_ to device" : "copy_";
  Launch launched = launch("kernel", {name, current_stream((to_host ? from : to).get_device()), where()}, operands);

  const Tensor& host = to_host ? to : from;
  bool pinned = crosses && PinnedAllocator::is_pinned(host.const_data_ptr());
  if (crosses && (!non_blocking || (to_host && !pinned))) host_wait(launched.operation);
  Tensor target = on_cpu(to), source = on_cpu(from);
  if (is_skipped(to)) return to;
  if (pinned && non_blocking && host.is_contiguous() && settings.checking) {
    leave_unfinished(launched, target, source, to_host);
  } else {
    target.copy_(source);
  }
  return to;
}

inline void record_stream(Tensor& tensor, Stream stream) {
  guard.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

inline void resize_storage(c10::Storage storage, int64_t nbytes) {
  c10::DeviceGuard on(storage.device());
  auto memory = device_allocator.allocate(nbytes);
  size_t kept = std::min<size_t>(nbytes, storage.nbytes());
  if (kept && !settings.dry) std::memcpy(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(nbytes);
}

// Python moves the data; this is the collective's launch.
inline void launch_collective(std::string name, at::TensorList reads, at::TensorList writes) {
  std::vector<Operand> operands;
  for (auto& tensor : reads) operands.push_back({tensor, false});
  for (auto& tensor : writes) operands.push_back({tensor, true});
  launch("collective", {name, current_stream(operands.at(0).tensor.get_device()), where()}, operands);
}

}  // namespace vgpu
