// Computing the values of a CUDA op on the CPU.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include <set>

#include "timeline.h"

namespace vgpu {

using at::Tensor;
using c10::IValue;
using Names = std::set<std::string>;
using Stack = std::vector<IValue>;

// What the op that this thread is computing draws its random numbers from.
inline thread_local uint64_t seed;

// While one of these lives, no autograd, autocast or Python mode sees this thread's ops.
struct Unobserved {
  using Modes = at::impl::PythonTorchFunctionTLS;

  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  const at::impl::TorchFunctionDisabledState modes = Modes::get_disabled_state();

  Unobserved() { Modes::set_disabled_state(at::impl::ALL_DISABLED); }
  ~Unobserved() { Modes::set_disabled_state(modes); }
};

// The value with `convert` applied to each tensor in it.
inline IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, convert));
  return list;
}

inline Stack mapped(Stack values, const std::function<Tensor(const Tensor&)>& convert) {
  for (IValue& value : values) value = mapped(value, convert);
  return values;
}

inline std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  mapped(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// A CPU tensor on the same memory. Like a pointer in a kernel's arguments, it does not own it.
inline Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  void* data = const_cast<void*>(tensor.const_data_ptr());
  Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.dtype());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline at::ScalarType widened(at::ScalarType type) {
  if (type == at::kHalf || type == at::kBFloat16) return at::kFloat;
  return type == at::kComplexHalf ? at::kComplexFloat : type;
}

inline bool is_written(const c10::Argument& argument) {
  // Batch norm's schemas do not declare that it updates its statistics.
  return (argument.alias_info() && argument.alias_info()->isWrite()) ||
         argument.name().starts_with("running_");
}

// An empty source stands for scratch data, which only the op's own backward would read.
inline void write(const IValue& targets, const IValue& sources, const std::string& op) {
  const auto to = tensors_in(targets), from = tensors_in(sources);
  for (size_t i = 0; i < std::min(to.size(), from.size()); ++i) {
    if (!to[i].numel() || !from[i].numel() || to[i].is_same(from[i])) continue;
    TORCH_CHECK(to[i].numel() == from[i].numel(), "The virtual GPU lacks values for ", op,
                ": CUDA gives ", to[i].sizes(), " where the CPU gives ", from[i].sizes());
    to[i].copy_(from[i].reshape(to[i].sizes()));
  }
}

// Call `op` on CPU tensors. As on a GPU, 16-bit arithmetic is done in fp32 and rounded once.
inline Stack compute(const c10::OperatorHandle& op, const Stack& args, bool widen) {
  const auto& parameters = op.schema().arguments();
  Stack stack = args;
  for (size_t i = 0; i < args.size(); ++i) {
    const std::string& name = parameters[i].name();
    if (name == "generator") stack[i] = at::detail::createCPUGenerator(seed);
    else if (name == "half_to_float") stack[i] = false;
    else if (widen && name.ends_with("dtype") && args[i].isInt())
      stack[i] = widened(args[i].toScalarType());
    else if (widen)
      stack[i] = mapped(args[i], [](const Tensor& t) { return t.to(widened(t.scalar_type())); });
  }
  const Stack given = stack;
  op.callBoxed(stack);
  for (size_t i = 0; i < args.size(); ++i)
    if (is_written(parameters[i])) write(args[i], given[i], op.schema().name());
  return stack;
}

}  // namespace vgpu
