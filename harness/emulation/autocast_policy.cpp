#include "harness/emulation/autocast_policy.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include <string>
#include <unordered_map>

#include "harness/emulation/autocast.h"
#include "harness/emulation/emulation.h"

namespace amp_regress {
namespace {

// The op lists below name these types without a namespace.
using namespace at;  // NOLINT(google-build-using-namespace)

// Overriding a kernel warns, and here it is the purpose.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void refuse_under_autocast(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false, op.schema().name(),
              " is unsafe to autocast, and CUDA refuses it; use binary_cross_entropy_with_logits");
}

// CUDA's casts, applied to CPU tensors. It takes the place of a torch::Library in the lists'
// macros.
struct CudaPolicy {
  template <typename Function>
  void impl(const char* op, Function* cast_and_call) {
    kernels.emplace(op, c10::KernelFunction::makeFromUnboxedRuntimeFunction(cast_and_call));
  }

  std::unordered_map<std::string, c10::KernelFunction> kernels;
};

// The lists come from the linked LibTorch, so the policy follows its version.
CudaPolicy listed_ops() {
  CudaPolicy m;
#define AMP_REGRESS_LOWER(...) KERNEL_CPU(__VA_ARGS__, lower_precision_fp)
#define AMP_REGRESS_FP32(...) KERNEL_CPU(__VA_ARGS__, fp32)
#define AMP_REGRESS_FP32_RESULT(...) KERNEL_CPU(__VA_ARGS__, fp32_set_opt_dtype)
#define AMP_REGRESS_PROMOTE(...) KERNEL_CPU(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(AMP_REGRESS_LOWER)
  AT_FORALL_FP32(AMP_REGRESS_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(AMP_REGRESS_FP32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_CPU)
  AT_FORALL_PROMOTE(AMP_REGRESS_PROMOTE)
  m.kernels.emplace("aten::binary_cross_entropy",
                    c10::KernelFunction::makeFromBoxedFunction<&refuse_under_autocast>());
  return m;
}

constexpr c10::DispatchKey cpu_key = c10::DispatchKey::AutocastCPU;
constexpr c10::DispatchKey cuda_key = c10::DispatchKey::AutocastCUDA;

// Stands at both keys for one op, and gives each call to the policy of its device.
class AutocastByPlace final : public c10::OperatorKernel {
 public:
  AutocastByPlace(const c10::OperatorHandle& op, c10::KernelFunction emulated)
      : cpu_(own_kernel(op, cpu_key)),
        cuda_(own_kernel(op, cuda_key)),
        emulated_(std::move(emulated)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    if (Emulation::current() == nullptr || keys.has_backend(c10::BackendComponent::CUDABit)) {
      if (cuda_ && keys.has(cuda_key)) return cuda_->callBoxed(op, keys, stack);
      return run_as_cpu(op, keys, stack);
    }
    const Place place = Operands({op, keys, *stack}).place_of_op();
    if (!is_on_gpu(place)) return run_as_cpu(op, keys, stack);
    const std::optional<c10::ScalarType> dtype = gpu_autocast_dtype(place);
    if (!dtype || !emulated_.isValid()) return run_uncast(op, keys, stack);
    // The kernel reads the CPU's dtype, and switches only the CPU's key off.
    const auto restore = c10::make_scope_exit([own = at::autocast::get_autocast_dtype(at::kCPU)] {
      at::autocast::set_autocast_dtype(at::kCPU, own);
    });
    at::autocast::set_autocast_dtype(at::kCPU, *dtype);
    const c10::impl::ExcludeDispatchKeyGuard excluded(cuda_key);
    emulated_.callBoxed(op, keys, stack);
  }

 private:
  static std::optional<c10::SafeKernelFunction> own_kernel(const c10::OperatorHandle& op,
                                                           c10::DispatchKey key) {
    if (!op.hasKernelForDispatchKey(key)) return std::nullopt;
    return op.getComputedKernelForDispatchKey(key);
  }

  static void run_uncast(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, cpu_key), stack);
  }

  void run_as_cpu(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    cpu_&& keys.has(cpu_key) ? cpu_->callBoxed(op, keys, stack) : run_uncast(op, keys, stack);
  }

  std::optional<c10::SafeKernelFunction> cpu_;
  std::optional<c10::SafeKernelFunction> cuda_;
  c10::KernelFunction emulated_;
};

}  // namespace

std::optional<c10::ScalarType> gpu_autocast_dtype(Place place) {
  if (const auto dtype = autocast_dtype(at::kCUDA)) return dtype;
  if (place == Place::gpu || Placement::current().is_in_cuda_autocast) return std::nullopt;
  return autocast_dtype(at::kCPU);
}

torch::Library register_cuda_autocast_policy() {
  static const CudaPolicy policy = listed_ops();
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    const std::string text = c10::toString(name);
    const auto listed = policy.kernels.find(text);
    const bool is_listed = listed != policy.kernels.end();
    if (!is_listed && !op->hasKernelForDispatchKey(cpu_key)) continue;
    const AutocastByPlace kernel(*op, is_listed ? listed->second : c10::KernelFunction());
    for (const c10::DispatchKey key : {cpu_key, cuda_key}) {
      auto function =
          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastByPlace>(kernel));
      library.impl(text.c_str(), torch::dispatch(key, std::move(function)));
    }
  }
  return library;
}

}  // namespace amp_regress
