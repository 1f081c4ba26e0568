// Calls that the CPU's kernels take and CUDA's do not. Inside `emulate`, tensors without a device
// count as the GPU's, so these are only calls that hardly occur on the host.
#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/rules/rule.h"
#include "harness/emulation/torch_release.h"

namespace amp_regress {
namespace {

void refuse_type(std::string_view kernel, at::ScalarType type) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, '"', kernel, "\" not implemented for '", type, "'");
}

void refuse_16_bits(const OpCall& call) {
  const auto is_wide = [&](at::ScalarType type) { return has_argument_of(call, type); };
  if (is_wide(at::kFloat) || is_wide(at::kDouble)) return;  // The others are promoted.
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    if (has_argument_of(call, type)) refuse_type(c10::str(base_name(call.schema()), "_cuda"), type);
  }
}

void refuse_to_unscale_bf16(const OpCall& call) {
  for (const c10::IValue& gradient : call.arguments()[0].toListRef()) {
    if (gradient.toTensor().scalar_type() == at::kBFloat16) {
      refuse_type("_amp_foreach_non_finite_check_and_unscale_cuda", at::kBFloat16);
    }
  }
}

// Batch norm alone has kernels for fp32 parameters beside a 16-bit input.
template <bool TakesFp32>
void refuse_other_parameters(const OpCall& call) {
  const at::ScalarType type = call.arguments()[0].toTensor().scalar_type();
  for (const std::string_view name : {"weight", "bias"}) {
    const c10::IValue* const parameter = call.find(name);
    if (parameter == nullptr || !parameter->isTensor() || !parameter->toTensor().defined())
      continue;
    const at::ScalarType found = parameter->toTensor().scalar_type();
    TORCH_CHECK(found == type || (TakesFp32 && is_low_precision(type) && found == at::kFloat),
                "expected scalar type ", type, " but found ", found, " (the ", name, " of ",
                call.schema().name(), ", which CUDA does not cast)");
  }
}

void refuse_mixed_interpolation(const OpCall& call) {
  const at::Tensor& start = call.arguments()[0].toTensor();
  for (const std::string_view name : {"end", "weight"}) {
    const c10::IValue& argument = *call.find(name);
    if (!argument.isTensor() || (name == "weight" && argument.toTensor().dim() == 0)) continue;
    TORCH_CHECK(argument.toTensor().dtype() == start.dtype(), "expected dtype ", start.dtype(),
                " for `", name, "` but got dtype ", argument.toTensor().dtype());
  }
}

// The CPU fills a single element by a plain cast, which gives an infinity. That is how `where`
// takes a number.
void refuse_overflowing_fill(const OpCall& call) {
  const bool is_new = call.find("s") != nullptr;
  const c10::IValue& value = *call.find(is_new ? "s" : "value");
  if (!value.isScalar()) return;
  const auto type = is_new ? call.find("dtype")->toOptional<at::ScalarType>()
                           : call.arguments()[0].toTensor().scalar_type();
  if (type == at::kHalf) std::ignore = value.toScalar().toHalf();
  if (type == at::kBFloat16) std::ignore = value.toScalar().toBFloat16();
}

// These add with atomics, and object to torch.use_deterministic_algorithms.
void alert_not_deterministic(const OpCall& call) {
  std::string_view name = base_name(call.schema());
  if (name.starts_with('_')) name.remove_prefix(1);
  at::Context::alertNotDeterministic(c10::str(name, "_cuda"));
}

void check_nll_loss2d(const OpCall& call) {
  refuse_other_parameters<false>(call);
  if (call.find("reduction")->toInt() != at::Reduction::None) alert_not_deterministic(call);
}

}  // namespace

Rule refusal_of(std::string_view name) {
  static const std::map<std::string_view, Rule> refusals{
      {"_amp_foreach_non_finite_check_and_unscale", refuse_to_unscale_bf16},
      {"angle", is_torch_since(14) ? nullptr : refuse_16_bits},
      {"fill", refuse_overflowing_fill},
      {"scalar_tensor", refuse_overflowing_fill},
      {"histc", refuse_16_bits},
      {"igamma", refuse_16_bits},
      {"igammac", refuse_16_bits},
      {"special_airy_ai", refuse_16_bits},
      {"special_erfcx", refuse_16_bits},
      {"special_log_ndtr", refuse_16_bits},
      {"special_ndtri", refuse_16_bits},
      {"special_zeta", refuse_16_bits},
      {"lerp", refuse_mixed_interpolation},
      {"native_batch_norm", refuse_other_parameters<true>},
      {"native_group_norm", refuse_other_parameters<false>},
      {"native_layer_norm", refuse_other_parameters<false>},
      {"nll_loss_forward", refuse_other_parameters<false>},
      {"nll_loss2d_forward", check_nll_loss2d},
      {"_adaptive_avg_pool2d_backward", alert_not_deterministic},
      {"_adaptive_avg_pool3d_backward", alert_not_deterministic},
      {"adaptive_max_pool2d_backward", alert_not_deterministic},
      {"avg_pool3d_backward", alert_not_deterministic},
      {"fractional_max_pool2d_backward", alert_not_deterministic},
      {"fractional_max_pool3d_backward", alert_not_deterministic},
      {"grid_sampler_2d_backward", alert_not_deterministic},
      {"grid_sampler_3d_backward", alert_not_deterministic},
      {"upsample_linear1d_backward", alert_not_deterministic}};
  if (name.starts_with("special_") && (has_word(name, "bessel") || has_word(name, "polynomial"))) {
    return refuse_16_bits;
  }
  const auto found = refusals.find(name);
  return found == refusals.end() ? nullptr : found->second;
}

}  // namespace amp_regress
