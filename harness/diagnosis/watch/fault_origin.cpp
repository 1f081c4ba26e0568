#include "harness/diagnosis/watch/fault_origin.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "harness/diagnosis/observed/masks.h"
#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

template <std::size_t Size>
bool is_one_of(const ObservedOp& op, const std::array<std::string_view, Size>& words) {
  return std::ranges::any_of(words, [&](auto word) { return has_word(op.base_name(), word); });
}

// At the place where it is largest, among those where `output` is not finite.
std::optional<double> value_in(at::ScalarType wider, const ObservedOp& op, const Operand& output) {
  const std::vector<at::Tensor> outputs = op.outputs_in(wider);
  if (outputs.empty()) return std::nullopt;
  const at::Tensor& wide = outputs[&output - op.outputs().data()];
  if (wide.sizes() != output.tensor.sizes()) return std::nullopt;
  at::Tensor values = wide.masked_select(computable(output.tensor).isfinite().logical_not());
  // Where the op also applied a mask, that is not what went wrong.
  if (values.isfinite().any().item<bool>()) values = values.masked_select(values.isfinite());
  return values[values.abs().argmax().item<std::int64_t>()].item<double>();
}

bool applies_mask(const ObservedOp& op, const Operand& output) {
  constexpr std::array<std::string_view, 11> ways{
      "add", "baddbmm", "copy", "div", "fill", "full", "mul", "scalar", "softmax", "sub", "where"};
  if (output.range().negative_infinities != output.range().nonfinite() || !is_one_of(op, ways)) {
    return false;
  }
  const auto holds_mask = [](const Operand& input) { return is_surely_mask(input.range().lowest); };
  return std::ranges::any_of(op.inputs(), holds_mask) ||
         std::ranges::any_of(op.numbers(), is_surely_mask);
}

FaultKind kind_of(const ObservedOp& op, const Operand& output, std::optional<double> exact,
                  bool is_backward) {
  if (is_fp8(output.tensor.scalar_type()) && has_word(op.base_name(), "copy")) {
    return FaultKind::overflow;  // Even where it gives NaN, as e4m3 has to.
  }
  if (applies_mask(op, output)) return FaultKind::mask_overflow;
  if (op.is_scaled_product() && output.range().nans == 0) return FaultKind::overflow;
  if (exact && std::isfinite(*exact)) {
    constexpr std::array<std::string_view, 11> sums{"addmm",  "baddbmm", "bmm",  "convolution",
                                                    "cumsum", "dot",     "mean", "mm",
                                                    "mv",     "sum",     "norm"};
    const bool fits = std::abs(*exact) <= largest_value_of(output.tensor.scalar_type());
    const bool is_sum = is_one_of(op, sums) || op.name().find("loss") != std::string::npos;
    return fits && is_sum ? FaultKind::running_sum : FaultKind::overflow;
  }
  // Without the values, an op that has poles may have met one.
  constexpr std::array<std::string_view, 16> singular{
      "acos",  "addcdiv", "asin", "atanh", "div",        "log",   "log10",   "log1p",
      "logit", "log2",    "mean", "norm",  "reciprocal", "rsqrt", "softmax", "sqrt"};
  const bool met_infinity = std::ranges::any_of(
      op.inputs(), [](const Operand& input) { return input.range().nonfinite() > 0; });
  const auto has_zero = [](const Operand& input) { return input.range().lowest <= 0; };
  const bool may_meet_pole = is_one_of(op, singular) && std::ranges::any_of(op.inputs(), has_zero);
  if (op.has_stand_ins() &&
      (met_infinity || op.inputs().empty() || (may_meet_pole && !is_backward) ||
       (may_meet_pole && output.range().nans > 0))) {
    return FaultKind::undefined;
  }
  // Fused attention and custom kernels cannot be run again, and in low precision they overflow.
  const bool may_be_mask =
      output.range().negative_infinities == output.range().nonfinite() && !is_backward;
  if (!exact && is_low_precision(output.tensor.scalar_type()) && !may_be_mask)
    return FaultKind::overflow;
  // fp64 overflows too, or there is no telling, so the op's name has to.
  constexpr std::array<std::string_view, 11> growing{
      "add", "addcmul", "copy", "cosh", "exp", "exp2", "expm1", "lerp", "mul", "sinh", "sub"};
  return output.range().nans == 0 && is_one_of(op, growing) ? FaultKind::overflow
                                                            : FaultKind::undefined;
}

}  // namespace

Fault fault_made_by(const ObservedOp& op, const Operand& output, const SiteTracker& sites) {
  const bool is_low = is_low_precision(output.tensor.scalar_type());
  const std::optional<double> reference = value_in(is_low ? at::kFloat : at::kDouble, op, output);
  const bool needs_fp64 = is_low && reference && !std::isfinite(*reference);
  const FaultKind kind =
      kind_of(op, output, needs_fp64 ? value_in(at::kDouble, op, output) : reference,
              sites.phase() == Phase::backward);
  Fault fault = op.fault(sites.site(op, &output), kind, output);
  fault.reference = reference;
  return fault;
}

Fault fault_brought_by(const ObservedOp& op, const Operand& input, const Operand& output,
                       const SiteTracker& sites) {
  Fault fault = op.fault(sites.site(op, &output), FaultKind::came_in, output);
  const std::string name = sites.name_of(input.tensor);
  fault.inputs = {
      facts_of(name.empty() ? std::string(input.name) : name, input.tensor, input.range())};
  return fault;
}

}  // namespace amp_regress
