#include "harness/emulation/ops/attention.h"

#include <ATen/ATen.h>

#include <limits>

#include "harness/emulation/ops/attention_backend.h"
#include "harness/emulation/torch_release.h"

namespace amp_regress {
namespace {

bool has_dense_heads(const OpCall& call) {
  return std::ranges::all_of(call.arguments().first(3), [](const c10::IValue& argument) {
    const at::Tensor& tensor = argument.toTensor();
    return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested();
  });
}

void check_attention_operands(const at::Tensor& query, const at::Tensor& key,
                              const at::Tensor& value, const at::Tensor& mask) {
  TORCH_CHECK(query.dtype() == key.dtype() && query.dtype() == value.dtype(),
              "attention needs a query, key and value of the same dtype, but got ", query.dtype(),
              ", ", key.dtype(), " and ", value.dtype());
  TORCH_CHECK(query.dim() >= 2 && key.dim() >= 2 && value.dim() >= 2 &&
                  query.sym_size(-1) == key.sym_size(-1) && key.sym_size(-2) == value.sym_size(-2),
              "attention: query ", query.sym_sizes(), ", key ", key.sym_sizes(), " and value ",
              value.sym_sizes(), " do not fit together");
  TORCH_CHECK(!mask.defined() || mask.dtype() == at::kBool || mask.dtype() == at::kFloat ||
                  mask.dtype() == query.dtype(),
              "attention needs a mask of bool, fp32 or the query's ", query.dtype(), ", but got ",
              mask.dtype());
}

// Before 2.12, PyTorch gives cuDNN a finite mask, so a row that is masked throughout sees all keys.
std::optional<at::Tensor> as_bias(const at::Tensor& mask, const at::Tensor& query,
                                  at::SDPBackend backend) {
  if (!mask.defined()) return std::nullopt;
  if (mask.scalar_type() != at::kBool) return mask;
  const bool is_finite = backend == at::SDPBackend::cudnn_attention && !is_torch_since(12);
  const double hidden = is_finite ? -65504 : -std::numeric_limits<double>::infinity();
  return at::where(mask, 0.0, at::scalar_tensor(hidden, query.scalar_type()));
}

bool report_attention_backend(const OpCall& call) {
  if (!has_dense_heads(call)) return false;
  const auto backend = static_cast<std::int64_t>(choose_attention_backend(call));
  torch::jit::drop(call.stack, call.arguments().size());
  call.stack.emplace_back(backend);
  return true;
}

}  // namespace

bool route_attention(const OpCall& call) {
  if (!has_dense_heads(call)) return false;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor query = tensor_named(call, "query");
  const at::Tensor key = tensor_named(call, "key");
  const at::Tensor value = tensor_named(call, "value");
  const at::Tensor mask = tensor_named(call, "attn_mask");
  check_attention_operands(query, key, value, mask);
  const double dropout = call.find("dropout_p")->toDouble();
  TORCH_CHECK(dropout >= 0 && dropout <= 1, "attention needs a dropout from 0 to 1, not ", dropout);
  const bool is_causal = call.find("is_causal")->toBool();
  const auto scale = call.find("scale")->toOptional<double>();
  const at::SDPBackend backend = choose_attention_backend(call);
  std::optional<at::Tensor> bias = as_bias(mask, query, backend);

  at::Tensor output;
  if (backend == at::SDPBackend::flash_attention) {
    output = std::get<0>(at::_scaled_dot_product_flash_attention(query, key, value, dropout,
                                                                 is_causal, false, scale));
  } else if (backend == at::SDPBackend::efficient_attention) {
    if (bias) {
      bias = bias->expand_symint(
          {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)});
    }
    output = std::get<0>(at::_scaled_dot_product_efficient_attention(query, key, value, bias, true,
                                                                     dropout, is_causal, scale));
  } else if (backend == at::SDPBackend::cudnn_attention) {
    output = std::get<0>(at::_scaled_dot_product_cudnn_attention(query, key, value, bias, true,
                                                                 dropout, is_causal, false, scale));
  } else {
    output = std::get<0>(at::_scaled_dot_product_attention_math(
        query, key, value, bias, dropout, is_causal, {}, scale, call.find("enable_gqa")->toBool()));
  }
  call.finish({output});
  return true;
}

const CudaKernels& attention_kernels() {
  static const CudaKernels kernels{{"scaled_dot_product_attention", route_attention},
                                   {"_fused_sdp_choice", report_attention_backend}};
  return kernels;
}

}  // namespace amp_regress
