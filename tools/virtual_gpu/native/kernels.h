// Runs any other operator at once with its CPU kernel, on aliases of the GPU's memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <span>

#include "tensors.h"

namespace vgpu {

using c10::IValue;

inline bool starts_with_any(const std::string& name, std::initializer_list<const char*> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto* prefix) { return name.starts_with(prefix); });
}

// `value`, with `change` applied to the tensor that it is, or to each in the list that it is.
template <class Change>
IValue map_tensors(const IValue& value, Change&& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// One call of an operator. Its arguments, and later its results, are the top of `stack`.
class Kernel {
 public:
  static void call(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Kernel(op, *stack).run(); }

 private:
  Kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op(op),
        schema(op.schema()),
        name(schema.name().substr(std::strlen("aten::"))),
        stack(stack),
        first(stack.size() - schema.arguments().size()) {}

  void run() {
    inspect_arguments();
    BelowAutograd below;
    c10::DeviceGuard on(Device(CUDA, gpu));
    Operation operation{name, current_stream(gpu), where()};
    if (!skipped || !return_written_argument()) {
      for (auto& value : top()) value = map_tensors(value, [&](auto& tensor) { return alias_of(tensor); });
      if (skipped) infer_shapes();
      else compute();
      follow_resized_outputs();
      for (auto& value : top()) value = map_tensors(value, [&](auto& tensor) { return result_of(tensor); });
    }
    launch("kernel", operation, operands);
    if (blocks_host) host_wait(operation);
  }

  std::span<IValue> top() { return std::span(stack).subspan(first); }

  void inspect_arguments() {
    blocks_host = name == "equal" || starts_with_any(name, {"_local_scalar_dense", "nonzero", "masked_select",
                                                            "_unique", "unique", "bincount", "repeat_interleave"});
    for (size_t i = 0; i < top().size(); i++) {
      if (top()[i].isDevice()) gpu = gpu_of(std::exchange(top()[i], Device(c10::kCPU)).toDevice());
      map_tensors(top()[i], [&](auto& tensor) { return inspect(schema.arguments()[i], tensor), tensor; });
    }
    if (gpu < 0) gpu = current_gpu;
    skipped &= !blocks_host;  // the host is about to read the values
  }

  void inspect(const c10::Argument& argument, const Tensor& tensor) {
    bool write = argument.alias_info() && argument.alias_info()->isWrite();
    bool indexing = name == "index" || starts_with_any(name, {"_index_put_impl", "_unsafe_index"});
    bool is_index = indexing && argument.name() == "indices";
    blocks_host |= is_index && (!tensor.is_cuda() || tensor.scalar_type() == at::kBool);
    bool allowed = tensor.is_cuda() ? gpu < 0 || gpu == tensor.get_device()
                                    : is_index || may_be_on_cpu(argument.name(), tensor, write);
    TORCH_CHECK(allowed, "Expected all tensors to be on the same device, but argument ", argument.name(), " of ", name,
                " is on ", tensor.device());
    if (!tensor.is_cuda()) return;
    gpu = tensor.get_device();
    operands.push_back({tensor, write});
    skipped |= is_skipped(tensor);
  }

  // CUDA takes a CPU scalar for most inputs.
  bool may_be_on_cpu(const std::string& argument, const Tensor& tensor, bool write) const {
    if (argument == "scalars") return true;
    if (name == "cat") return tensor.dim() == 1 && !tensor.numel();
    if (starts_with_any(name, {"_foreach", "_fused"}) && argument != "lr" && argument != "other") return false;
    return !tensor.dim() && !write;
  }

  // For a skipped kernel that has no new shape to infer.
  bool return_written_argument() {
    auto& last = stack.back();
    bool has_out = schema.returns().size() == 1 && schema.arguments().back().is_out();
    has_out = has_out && last.isTensor() && last.toTensor().numel();
    if (!has_out && !name.ends_with('_') && !schema.returns().empty()) return false;
    IValue written = has_out ? last : top().front();
    stack.resize(first);
    if (!schema.returns().empty()) stack.push_back(written);
    return true;
  }

  Tensor alias_of(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    Tensor& alias = aliases[tensor.unsafeGetTensorImpl()];
    if (alias.defined()) return alias;
    if (skipped) alias = at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    else alias = cpu_alias(tensor, storages[tensor.storage().unsafeGetStorageImpl()]);
    originals[alias.unsafeGetTensorImpl()] = tensor;
    return alias;
  }

  void compute() {
    bool random = op.hasTag(at::Tag::nondeterministic_seeded);
    if (random) hooks.around_random_kernel(gpu, true);
    auto restore = c10::make_scope_exit([&] { if (random) hooks.around_random_kernel(gpu, false); });
    op.callBoxed(stack);
  }

  // Many meta kernels are Python, and slow, so their results are kept.
  void infer_shapes() {
    if (schema.is_mutable()) return compute();
    static auto& known = immortal<std::map<std::string, std::vector<IValue>>>();
    std::string key = signature();
    if (auto found = known.find(key); found != known.end()) {
      stack.resize(first);
      stack.insert(stack.end(), found->second.begin(), found->second.end());
    } else {
      compute();
      known[key].assign(top().begin(), top().end());
    }
  }

  std::string signature() {
    std::string key = name + schema.overload_name();
    auto append = [&](IntArrayRef numbers) {
      key.append(reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t));
    };
    for (auto& value : top()) {
      if (value.isInt() || value.isBool() || value.isIntList()) key += c10::str(value, ';');
      map_tensors(value, [&](auto& tensor) {
        append(tensor.sizes()), append(tensor.strides()), key += char(tensor.scalar_type());
        return tensor;
      });
    }
    return key;
  }

  void follow_resized_outputs() {
    for (auto& [tensor, write] : operands) {
      Tensor& alias = aliases[tensor.unsafeGetTensorImpl()];
      if (!write || alias.sizes() == tensor.sizes()) continue;
      tensor.resize_(alias.sizes());
      if (!skipped) on_cpu(tensor).copy_(alias);
    }
  }

  Tensor result_of(const Tensor& tensor) {
    if (auto found = originals.find(tensor.unsafeGetTensorImpl()); found != originals.end()) return found->second;
    Device device(CUDA, gpu);
    Tensor result = tensor.is_non_overlapping_and_dense()
                        ? empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type(), {}, device, {})
                        : empty(tensor.sizes(), tensor.scalar_type(), {}, device, {}, {});
    if (!skipped && tensor.numel()) on_cpu(result).copy_(tensor);
    operands.push_back({result, true});
    return result;
  }

  const c10::OperatorHandle& op;
  const c10::FunctionSchema& schema;
  const std::string name;
  torch::jit::Stack& stack;
  const size_t first;

  int gpu = -1;
  bool skipped = false;  // in a dry run, so that only the results' shapes are found
  bool blocks_host = false;
  std::vector<Operand> operands;
  std::map<void*, Tensor> aliases, originals;  // each by the other's TensorImpl
  std::map<void*, c10::Storage> storages;      // of the aliases, by the GPU's
};

// Views, `set_` and `resize_` touch no element, so the CPU's kernel serves on the GPU's tensors.
inline void change_layout(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

}  // namespace vgpu
