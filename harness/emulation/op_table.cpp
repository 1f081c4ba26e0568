// Decides, once per op, who computes it under emulation.
#include "harness/emulation/op_table.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>

#include "harness/dispatch/lasting_schema.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/emulation.h"
#include "harness/emulation/ops/attention.h"
#include "harness/emulation/ops/block_product.h"
#include "harness/emulation/ops/convolution.h"
#include "harness/emulation/ops/fp8/fp8_kernels.h"
#include "harness/emulation/ops/fused_attention.h"
#include "harness/emulation/ops/group_norm.h"
#include "harness/emulation/ops/indexed_sums.h"
#include "harness/emulation/ops/matrix_products.h"
#include "harness/emulation/ops/pointwise.h"
#include "harness/emulation/ops/random.h"
#include "harness/emulation/ops/recurrent_cells.h"
#include "harness/emulation/ops/recurrent_layers.h"
#include "harness/emulation/ops/scans.h"
#include "harness/emulation/ops/sync_batch_norm.h"
#include "harness/emulation/ops/widened.h"
#include "harness/emulation/placement.h"
#include "harness/emulation/rounding_variant.h"

namespace amp_regress {
namespace {

using Handler = void (*)(const OpCall&);

void run_unchanged(const OpCall& call) {
  call.run();
  vary_last_bits(call);
}

void run_and_name(const OpCall& call) {
  Emulation::current()->note_unemulated(call.schema().name());
  call.run();
}

bool is_unreadable_tensor(const c10::IValue& argument) {
  if (!argument.isTensor()) return false;
  const at::Tensor& tensor = argument.toTensor();
  return tensor.defined() && tensor.scalar_type() != at::kBool && !can_emulate(tensor);
}

// Whether the emulated kernels can read every tensor argument. If not, the op is named.
bool check_operands(const OpCall& call) {
  const auto arguments = call.arguments();
  const auto unreadable = std::ranges::find_if(arguments, is_unreadable_tensor);
  if (unreadable == arguments.end()) return true;
  const at::Tensor& tensor = unreadable->toTensor();
  const bool is_dense = tensor.layout() == at::kStrided && !tensor.is_nested();
  Emulation::current()->note_unemulated(
      c10::str(call.schema().name(), " (",
               is_dense ? c10::toString(tensor.scalar_type()) : "not dense", ")"));
  return false;
}

template <Handler Emulate>
void emulate_or_name(const OpCall& call) {
  if (!check_operands(call)) return call.run();
  const PlainOps plain;
  Emulate(call);
}

void run_composite(const OpCall& call) {
  call.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, call.stack);
}

// The fused kernels take only dense tensors.
void run_attention(const OpCall& call) {
  check_operands(call);
  run_composite(call);
}

// CUDA's fused dropout scales in fp32; the CPU's rounds the factor to the tensor's type.
void run_dropout(const OpCall& call) {
  const at::Tensor input = call.arguments()[0].toTensor();
  const double probability = call.find("p")->toDouble();
  const bool is_fused = !call.schema().is_mutable() && call.find("train")->toBool() &&
                        probability > 0 && probability < 1 && can_emulate(input);
  if (!is_fused) return run_composite(call);
  call.finish({std::get<0>(at::native_dropout(input, probability, true))});
}

// cuDNN runs a whole recurrent layer in one kernel, with casts and roundings of its own.
void run_recurrent_layer(const OpCall& call) {
  Emulation::current()->note_unemulated(call.schema().name());
  run_composite(call);
}

const std::map<std::string_view, Handler> fused_ops{{"scaled_dot_product_attention", run_attention},
                                                    {"dropout", run_dropout},
                                                    {"lstm", run_recurrent_layer},
                                                    {"lstm_cell", run_composite},
                                                    {"gru", run_recurrent_layer},
                                                    {"gru_cell", run_composite},
                                                    {"rnn_tanh", run_recurrent_layer},
                                                    {"rnn_relu", run_recurrent_layer}};

const std::map<std::string_view, Handler> matrix_ops{
    {"mm", emulate_or_name<emulate_product>},
    {"bmm", emulate_or_name<emulate_product>},
    {"mv", emulate_or_name<emulate_product>},
    {"dot", emulate_or_name<emulate_product>},
    {"vdot", emulate_or_name<emulate_product>},
    {"addmm", emulate_or_name<emulate_product>},
    {"addmv", emulate_or_name<emulate_product>},
    {"addbmm", emulate_or_name<emulate_product>},
    {"baddbmm", emulate_or_name<emulate_product>},
    {"_addmm_activation", emulate_or_name<emulate_product>},
    {"convolution", emulate_or_name<emulate_convolution>},
    {"_convolution", emulate_or_name<emulate_convolution>},
    {"convolution_backward", emulate_or_name<emulate_convolution_backward>}};

// By name, so that an op from a later LibTorch or an extension is caught too. An op without a
// kernel of its own is made of other ops, which come through the hook one by one.
bool has_own_matrix_kernel(const c10::OperatorHandle& op) {
  constexpr std::array<std::string_view, 36> words{
      "mm",          "addmm",     "smm",    "hspmm",       "sspaddmm", "gemm",
      "matmul",      "linear",    "conv1d", "conv2d",      "conv3d",   "conv",
      "convolution", "attention", "rnn",    "lstm",        "gru",      "transformer",
      "cholesky",    "solve",     "inv",    "inverse",     "lu",       "ldl",
      "qr",          "geqrf",     "ormqr",  "householder", "svd",      "eig",
      "eigh",        "eigvals",   "det",    "slogdet",     "lstsq",    "qlinear"};
  constexpr std::array backends{c10::DispatchKey::CPU, c10::DispatchKey::SparseCPU,
                                c10::DispatchKey::SparseCsrCPU, c10::DispatchKey::MkldnnCPU,
                                c10::DispatchKey::QuantizedCPU};
  const std::string_view name = base_name(op.schema());
  return std::ranges::any_of(words, [&](auto word) { return has_word(name, word); }) &&
         std::ranges::any_of(backends, [&](auto key) { return op.hasKernelForDispatchKey(key); }) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

// An extension's CPU kernel says nothing of how its CUDA kernel rounds, or of what autocast does to
// it there.
bool is_extension_with_cuda_kernel(const c10::OperatorHandle& op) {
  constexpr std::array<std::string_view, 4> pytorchs_own{"aten::", "c10d::", "fsdp::", "prims::"};
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         std::ranges::none_of(pytorchs_own,
                              [&](auto space) { return op.schema().name().starts_with(space); });
}

Handler choose_handler(const c10::OperatorHandle& op) {
  if (op.schema().name().starts_with("aten::")) {
    for (const auto* table : {&matrix_ops, &fused_ops}) {
      const auto found = table->find(base_name(op.schema()));
      if (found != table->end()) return found->second;
    }
    if (const Handler widened = widened_handler(op)) return widened;
  }
  return has_own_matrix_kernel(op) || is_extension_with_cuda_kernel(op) ? run_and_name
                                                                        : run_unchanged;
}

CudaKernel kernel_in(std::initializer_list<const CudaKernels*> families,
                     const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (!name.starts_with("aten::") && !name.starts_with("amp_regress::")) return nullptr;
  for (const CudaKernels* const family : families) {
    const auto found = family->find(base_name(op.schema()));
    if (found != family->end()) return found->second;
  }
  return nullptr;
}

// The CPU has no kernel for these ops, so there are no general rules to leave them to.
CudaKernel only_kernel_of(const c10::OperatorHandle& op) {
  return kernel_in(
      {&fused_attention_kernels(), &recurrent_cell_kernels(), &sync_batch_norm_kernels()}, op);
}

CudaKernel choose_cuda_kernel(const c10::OperatorHandle& op) {
  const CudaKernel kernel = kernel_in(
      {&attention_kernels(), &block_product_kernels(), &fp8_kernels(), &group_norm_kernels(),
       &indexed_sum_kernels(), &pointwise_kernels(), &recurrent_layer_kernels(), &scan_kernels()},
      op);
  return kernel != nullptr ? kernel : random_kernel(op);
}

void run_only_kernel(const OpCall& call) { only_kernel_of(call.op)(call); }

struct Route {
  explicit Route(const c10::OperatorHandle& op)
      : cuda_kernel(choose_cuda_kernel(op)),
        general(only_kernel_of(op) != nullptr ? run_only_kernel : choose_handler(op)) {}

  CudaKernel cuda_kernel;
  Handler general;
};

// vmap takes attention apart before autograd sees it.
void on_batched_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const OpCall call{op, {}, *stack};
  const bool is_emulated =
      Emulation::current() != nullptr && is_on_gpu(Operands(call).place_of_op());
  if (!is_emulated || !route_attention(call)) run_composite(call);
}

void on_late_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_only_kernel({op, {}, *stack});
}

// A graph may outlive its emulation. These kernels then finish it, or say why they cannot.
torch::Library register_late_backward_ops() {
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  for (const CudaKernels* const family : {&fused_attention_kernels(), &recurrent_cell_kernels()}) {
    for (const auto& [name, kernel] : *family) {
      const auto op = c10::Dispatcher::singleton().findOp({c10::str("aten::", name), ""});
      if (op && has_word(name, "backward") && !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
        library.impl(std::string(name).c_str(),
                     torch::CppFunction::makeFromBoxedFunction<&on_late_backward>());
      }
    }
  }
  return library;
}

// Overriding a kernel warns, and here it is the purpose.
struct OverrideQuietly : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void on_fused_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const OpCall call{op, {}, *stack};
  Emulation::current() == nullptr ? run_composite(call)
                                  : run_placed(call, run_emulated, run_composite);
}

}  // namespace

void run_emulated(const OpCall& call) {
  thread_local std::unordered_map<const c10::FunctionSchema*, Route> routes;
  const Route route = routes.try_emplace(&lasting_schema(call.op), call.op).first->second;
  if (route.cuda_kernel != nullptr && route.cuda_kernel(call)) return;
  route.general(call);
}

torch::Library register_fused_ops() {
  static const torch::Library late_backward_ops = register_late_backward_ops();
  OverrideQuietly quietly;
  const c10::WarningUtils::WarningHandlerGuard guard(&quietly);
  torch::Library library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  library.impl("scaled_dot_product_attention",
               torch::dispatch(c10::DispatchKey::FuncTorchVmapMode,
                               torch::CppFunction::makeFromBoxedFunction<&on_batched_attention>()));
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    constexpr std::string_view prefix = "aten::";
    if (name.name.starts_with(prefix) && fused_ops.contains(name.name.substr(prefix.size()))) {
      library.impl(c10::toString(name).c_str(),
                   torch::dispatch(c10::DispatchKey::AutogradCPU,
                                   torch::CppFunction::makeFromBoxedFunction<&on_fused_op>()));
    }
  }
  return library;
}

}  // namespace amp_regress
