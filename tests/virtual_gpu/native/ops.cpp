// Wraps each CUDA kernel of torch. The real one runs first, with launches that do nothing: it makes
// CUDA's own checks and errors, and allocates the results. The CPU then gives the values.
#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/hash.h>

#include <cstring>

#include "host.h"
#include "state.h"

extern "C" int cudaDeviceSynchronize();

namespace vgpu {
namespace {

// These launch nothing themselves, or only through other ops.
const Names kLeftAlone = {
    "empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_fused_sdp_choice",
    "_local_scalar_dense", "_efficientzerotensor", "_cudnn_rnn_flatten_weight",
    "_embedding_bag_backward"};
// These have one kernel for all devices, which reaches CUDA's without the dispatcher.
const Names kComposite = {"copy_", "_convolution", "convolution", "convolution_backward"};
// Their host code reads values, as for the size of the result, so a dry run cannot get through.
const Names kReadValues = {
    "nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive", "mode",
    "unique_dim_consecutive", "bincount", "repeat_interleave", "equal", "_to_sparse", "nms",
    "linalg_eig", "_linalg_eigvals", "segment_reduce", "_nested_tensor_from_mask",
    "_nested_tensor_from_mask_left_aligned"};
// The sparse ops that launch kernels of their own. The others are made of dense ops.
const Names kSparse = {"_coalesce", "add", "add_", "mul", "mul_", "sparse_mask"};
// What nn.TransformerEncoder runs on the nested tensor that it makes of a padded batch.
const Names kNested = {
    "_transformer_encoder_layer_fwd", "_native_multi_head_attention", "to_padded_tensor"};
// Their results depend on the dtype's own limits, so they are not computed in fp32.
const Names kNotWidened = {"nan_to_num", "nextafter", "nextafter_", "uniform_", "random_"};

struct DryRun {
  const int before = dry;
  explicit DryRun(bool on) { dry = on; }
  ~DryRun() { dry = before; }
};

c10::Device device_of(const Stack& args) {
  for (const IValue& arg : args)
    for (const Tensor& tensor : tensors_in(arg))
      if (tensor.is_cuda()) return tensor.device();
  return c10::impl::VirtualGuardImpl(at::kCUDA).getDevice();
}

// The CPU's random numbers follow from the state of CUDA's generator, which the dry run advances.
// So seeding it and restoring its state work, and the CPU's own generator is never touched.
std::function<uint64_t()> seeds_for(const Stack& args, c10::Device device, void* stream) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  for (const IValue& arg : args)
    if (arg.isGenerator()) generator = arg.toGenerator();
  if (vgpu_is_capturing(stream)) {  // each replay draws anew
    static std::atomic<uint64_t> replays;
    return [] { return c10::twang_mix64(++replays); };
  }
  const uint64_t start = c10::twang_mix64(generator.current_seed());
  return [value = c10::twang_mix64(start + generator.get_offset())] { return value; };
}

// Pinned memory holds rubbish until the host has waited for the copy.
void copy_late(const Tensor& to, const Tensor& from) {
  if (!to.is_non_overlapping_and_dense()) return void(to.copy_(from));
  const Tensor values = to.clone().copy_(from);
  void* address = std::memset(to.data_ptr(), 0x7f, to.nbytes());
  on_arrival([=] { std::memcpy(address, values.data_ptr(), values.nbytes()); });
}

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(const c10::OperatorHandle& op, c10::DispatchKey key, std::string name)
      : real_(op.getComputedKernelForDispatchKey(key)),
        name_(std::move(name)),
        whole_on_host_(key != c10::DispatchKey::CUDA || kReadValues.count(name_)),
        values_(c10::Dispatcher::singleton()
                    .findSchema({"virtual_gpu::" + name_, op.operator_name().overload_name})
                    .value_or(op)),
        has_values_(values_ != op || op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (dry && !whole_on_host_) return real_.callBoxed(op, keys, stack);
    TORCH_CHECK(has_values_ || whole_on_host_, "The virtual GPU lacks values for ", op.operator_name(),
                ". Define them in tests/virtual_gpu/values.");
    const size_t base = stack->size() - op.schema().arguments().size();
    const Stack args(stack->begin() + base, stack->end());
    stack->resize(base);
    const Stack results = whole_on_host_ ? run_on_host(op, args) : run(op, keys, args);
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  Stack run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, const Stack& args) const {
    const c10::Device device = device_of(args);
    void* stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).native_handle();
    const bool random = op.hasTag(at::Tag::nondeterministic_seeded);
    const auto seeds = random ? seeds_for(args, device, stream) : nullptr;
    Stack results = args;
    lacking = nullptr;
    try {
      DryRun on(true);
      real_.callBoxed(op, keys, &results);
    } catch (const c10::Error&) {
      // CUDA's checks have passed if the op got as far as a library that we lack, such as cuSOLVER.
      if (!lacking) throw;
      return run_on_host(op, args);
    }
    Unobserved unobserved;
    const Stack inputs = mapped(args, on_host), outputs = mapped(results, on_host);
    if (name_ == "copy_") {
      const Tensor to = inputs[0].toTensor(), from = inputs[1].toTensor();
      const bool late = args[2].toBool() && args[0].toTensor().is_cpu() && to.is_pinned();
      enqueue(stream, [=] {
        Unobserved unobserved;
        late ? copy_late(to, from) : void(to.copy_(from));
      });
      return results;
    }
    enqueue(stream, [=, this] {
      Unobserved unobserved;
      if (seeds) seed = seeds();
      const Stack values = compute(values_, inputs, !kNotWidened.count(name_));
      const auto& returns = op.schema().returns();
      for (size_t i = 0; i < outputs.size(); ++i)
        if (!returns[i].alias_info()) write(outputs[i], values[i], name_);
    });
    return results;
  }

  // Copy the arguments to the CPU, run the op there, and copy its results back.
  Stack run_on_host(const c10::OperatorHandle& op, const Stack& args) const {
    TORCH_CHECK(!cudaDeviceSynchronize(), name_, " waits for the GPU, which a capture forbids");
    const long waits = vgpu_counts.waits;
    DryRun off(false);
    Unobserved unobserved;
    const Stack given = mapped(args, [](const Tensor& t) { return t.cpu(); });
    const auto& schema = op.schema();
    for (size_t i = 0; i < args.size(); ++i)  // a dry run may have left them in another shape
      if (schema.arguments()[i].is_out() && !whole_on_host_) given[i].toTensor().resize_({0});
    Stack results = given;
    op.callBoxed(results);
    results = mapped(results, [&](const Tensor& t) { return t.to(device_of(args)); });
    for (size_t i = 0, out = 0; i < args.size(); ++i) {
      if (!is_written(schema.arguments()[i])) continue;
      const Tensor to = args[i].toTensor(), from = given[i].toTensor();
      (to.is_sparse() ? to : to.resize_(from.sizes())).copy_(from);
      if (out < results.size()) results[out++] = to;
    }
    vgpu_counts.waits = waits;  // those of our copies are not the op's
    return results;
  }

  const c10::SafeKernelFunction real_;
  const std::string name_;
  const bool whole_on_host_;
  const c10::OperatorHandle values_;  // our definition if there is one, or else the op itself
  const bool has_values_;
};

bool is_view(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
}

void wrap(const c10::OperatorHandle& op, c10::DispatchKey key, const std::string& name) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op, key, name));
  // The handle is leaked, since the kernel goes when it does.
  new auto(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel),
                                                     std::nullopt, nullptr, "virtual GPU"));
}

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace
}  // namespace vgpu

extern "C" {

uint64_t vgpu_seed() { return vgpu::seed; }

void vgpu_wrap_kernels(const char* library) {
  using namespace vgpu;
  using c10::DispatchKey;
  Quiet quiet;  // about overriding torch's kernels
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  c10::WarningUtils::WarnAlways always;  // so that the one warning is not used up
  for (const auto& full_name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(full_name);
    const std::string name = full_name.name.substr(full_name.name.find("::") + 2);
    if (!op || full_name.getNamespace() != library || is_view(*op)) continue;
    if (name.starts_with("_use_") || kLeftAlone.count(name)) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CUDA) || kComposite.count(name))
      wrap(*op, DispatchKey::CUDA, name);
    if (op->hasKernelForDispatchKey(DispatchKey::SparseCUDA) && kSparse.count(name))
      wrap(*op, DispatchKey::SparseCUDA, name);
    if (op->hasKernelForDispatchKey(DispatchKey::NestedTensorCUDA) && kNested.count(name))
      wrap(*op, DispatchKey::NestedTensorCUDA, name);
  }
}

}
