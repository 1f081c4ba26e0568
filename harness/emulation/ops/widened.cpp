#include "harness/emulation/ops/widened.h"

#include <ATen/ATen.h>
#include <ATen/native/TypeProperties.h>

#include <algorithm>
#include <set>
#include <vector>

#include "harness/dispatch/op_hook.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/emulation/rounding_variant.h"

// GCC 12 takes the dtype inside an IValue for a pointer, and warns of a write through it.
#if __GNUC__ == 12
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#endif

namespace amp_regress {
namespace {

using Names = std::set<std::string_view>;

// These only select or compare values, or their meaning depends on the type.
const Names exact_pointwise_ops{"abs",
                                "clone",
                                "eq",
                                "frexp",
                                "ge",
                                "gt",
                                "isinf",
                                "isnan",
                                "isneginf",
                                "isposinf",
                                "le",
                                "lt",
                                "masked_fill",
                                "nan_to_num",
                                "ne",
                                "neg",
                                "nextafter",
                                "relu",
                                "threshold_backward",
                                "where"};

// Every result has the type of the first tensor.
const Names summing_ops{"_adaptive_avg_pool2d",
                        "_adaptive_avg_pool2d_backward",
                        "_adaptive_avg_pool3d",
                        "_adaptive_avg_pool3d_backward",
                        "_log_softmax",
                        "_log_softmax_backward_data",
                        "_softmax",
                        "_softmax_backward_data",
                        "avg_pool2d",
                        "avg_pool2d_backward",
                        "avg_pool3d",
                        "avg_pool3d_backward",
                        "cumsum",
                        "embedding_dense_backward",
                        "gelu",
                        "gelu_backward",
                        "glu",
                        "glu_backward",
                        "hardswish",
                        "hardswish_backward",
                        "linalg_vector_norm",
                        "mean",
                        "nansum",
                        "nll_loss2d_backward",
                        "nll_loss_backward",
                        "nll_loss_forward",
                        "norm",
                        "prod",
                        "std",
                        "std_mean",
                        "sum",
                        "var",
                        "var_mean"};

// The statistics that follow the first result stay in fp32.
const Names normalising_ops{"native_batch_norm", "native_layer_norm"};

// The gradients that follow the first result have the weight's type.
const Names normalising_backward_ops{"native_batch_norm_backward", "native_group_norm_backward",
                                     "native_layer_norm_backward"};

at::Tensor tensor_in(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

bool is_low_precision_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         is_low_precision(value.toTensor().scalar_type());
}

// Runs the op on fp32 copies of its arguments, and leaves the original call as it was.
std::vector<at::Tensor> results_in_fp32(const OpCall& call, torch::jit::Stack arguments) {
  std::vector<std::pair<at::Tensor, at::Tensor>> running_statistics;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = call.schema().arguments()[i].name();
    c10::IValue& argument = arguments[i];
    if (is_low_precision_tensor(argument)) {
      const at::Tensor original = argument.toTensor();
      argument = original.to(at::kFloat);
      // Batch norm updates these in place, although its schema does not say so.
      if (name.starts_with("running_")) {
        running_statistics.emplace_back(original, argument.toTensor());
      }
    } else if (name.ends_with("dtype") && !argument.isNone()) {
      argument = at::kFloat;
    }
  }
  const OpCall widened{call.op, call.remaining_keys, arguments};
  widened.run();
  vary_last_bits(widened);
  for (const auto& [original, updated] : running_statistics) original.copy_(updated);
  std::vector<at::Tensor> results;
  std::ranges::transform(widened.results(), std::back_inserter(results), tensor_in);
  return results;
}

torch::jit::Stack copy_arguments(const OpCall& call) {
  return {call.arguments().begin(), call.arguments().end()};
}

// The type of the op's first result, if that is fp16 or bf16 and comes from a dense such tensor.
std::optional<at::ScalarType> low_precision_result(const OpCall& call) {
  const c10::IValue& first = call.arguments()[0];
  if (!is_low_precision_tensor(first) || !can_emulate(first.toTensor())) return std::nullopt;
  const at::ScalarType type = first.toTensor().scalar_type();
  for (const std::string_view name : {"dtype", "input_dtype"}) {
    const c10::IValue* const asked = call.find(name);
    if (asked != nullptr && !asked->isNone() && asked->toScalarType() != type) return std::nullopt;
  }
  return type;
}

void run_natively(const OpCall& call) {
  call.run();
  vary_last_bits(call);
}

void finish_rounded(const OpCall& call, std::vector<at::Tensor> results, at::ScalarType first_type,
                    at::ScalarType other_type) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined() && results[i].scalar_type() == at::kFloat) {
      results[i] = results[i].to(i == 0 ? first_type : other_type);
    }
  }
  call.finish(results);
}

void widen_pointwise(const OpCall& call) {
  if (std::ranges::none_of(call.arguments(), is_low_precision_tensor)) return run_natively(call);
  at::native::ResultTypeState state;
  for (std::size_t i = 0; i < call.arguments().size(); ++i) {
    const at::Tensor tensor = tensor_in(call.arguments()[i]);
    if (!tensor.defined() || call.schema().arguments()[i].is_out()) continue;
    if (tensor.layout() != at::kStrided || tensor.is_nested()) return run_natively(call);
    state = at::native::update_result_type_state(tensor, state);
  }
  const at::ScalarType type = at::native::result_type(state);
  if (!is_low_precision(type)) return run_natively(call);

  const PlainOps plain;
  // A kernel reads every tensor in the result's type, counts too; only a plain number keeps fp32's
  // precision.
  torch::jit::Stack arguments = copy_arguments(call);
  for (c10::IValue& argument : arguments) {
    const at::Tensor tensor = tensor_in(argument);
    if (tensor.defined() && tensor.scalar_type() != at::kBool &&
        !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      argument = tensor.to(type);
    }
  }
  finish_rounded(call, results_in_fp32(call, std::move(arguments)), type, type);
}

enum class OtherResults : std::uint8_t { like_first, fp32, like_weight };

template <OtherResults Others>
void widen(const OpCall& call) {
  const auto type = low_precision_result(call);
  if (!type) return run_natively(call);
  const PlainOps plain;
  at::ScalarType others = Others == OtherResults::fp32 ? at::kFloat : *type;
  if (Others == OtherResults::like_weight) {
    const at::Tensor weight = tensor_in(*call.find("weight"));
    if (weight.defined()) others = weight.scalar_type();
  }
  finish_rounded(call, results_in_fp32(call, copy_arguments(call)), *type, others);
}

// CUDA's kernel stores the sum and the count in the result's type, and only then divides.
void widen_nll_loss2d(const OpCall& call) {
  const auto type = low_precision_result(call);
  if (!type || call.find("reduction")->toInt() != at::Reduction::Mean) {
    return widen<OtherResults::like_first>(call);
  }
  const PlainOps plain;
  *call.find("reduction") = static_cast<std::int64_t>(at::Reduction::Sum);
  std::vector<at::Tensor> results = results_in_fp32(call, copy_arguments(call));
  results[0] = results[0].to(*type).to(at::kFloat) / results[1].to(*type).to(at::kFloat);
  finish_rounded(call, std::move(results), *type, *type);
}

}  // namespace

void (*widened_handler(const c10::OperatorHandle& op))(const OpCall&) {
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return nullptr;  // Its parts come through the hook, as they do outside inference mode.
  }
  // Such as aten::equal, which is tagged as pointwise. It has nothing to round.
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  if (!std::ranges::all_of(op.schema().returns(), is_tensor)) return nullptr;
  const std::string_view name = base_name(op.schema());
  if (name == "nll_loss2d_forward") return widen_nll_loss2d;
  if (summing_ops.contains(name) || has_word(name, "upsample")) {
    return widen<OtherResults::like_first>;
  }
  if (normalising_ops.contains(name)) return widen<OtherResults::fp32>;
  if (normalising_backward_ops.contains(name)) return widen<OtherResults::like_weight>;
  if (op.hasTag(at::Tag::pointwise) && !exact_pointwise_ops.contains(name)) return widen_pointwise;
  return nullptr;
}

}  // namespace amp_regress
