#include "harness/tracing/decisions.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "harness/tracing/tensor_sketch.h"

namespace amp_regress {
namespace {

// Of the root mean square of a ReLU's inputs: about thirty roundings in fp32.
constexpr float near_tie = 2e-6F;
// What is assumed of an op that has overwritten its input.
constexpr double unknown_choice_error = 0.1;

// Where the slope of an activation jumps.
std::optional<std::array<float, 2>> kinks_of(const ObservedOp& op) {
  constexpr float none = std::numeric_limits<float>::infinity();
  const auto number = [&](std::size_t index) { return op.arguments()[index].toScalar().toFloat(); };
  const std::string_view name = op.base_name();
  if (name == "threshold_backward") return {{number(2), none}};
  if (name == "leaky_relu_backward") return {{0, none}};
  if (name == "hardtanh_backward") return {{number(2), number(3)}};
  if (name == "hardsigmoid_backward") return {{-3, 3}};
  if (name == "hardshrink_backward") return {{-number(2), number(2)}};
  return std::nullopt;
}

// Moves each value by up to 30 units in its last place. Equal values stay equal, and round ones
// stay.
at::Tensor jittered(const at::Tensor& values) {
  const at::Tensor bits = values.to(at::kFloat).view(at::kInt);
  return bits.bitwise_and(15).mul_(2).bitwise_xor_(bits).view(at::kFloat);
}

}  // namespace

double error_from_masks(const ObservedOp& op, const at::Tensor& result, const TwinOf& twin_of) {
  const auto kinks = kinks_of(op);
  if (!kinks || op.schema().is_mutable()) return 0;
  const at::Tensor& input = op.arguments()[1].toTensor();
  const at::Tensor twin = twin_of(input);
  const at::Tensor real = host_floats(input);
  const at::Tensor exact = twin.defined() ? host_floats(twin) : real;
  const at::Tensor incoming = host_floats(op.arguments()[0].toTensor().expand_as(input));
  const auto [low, high] = *kinks;
  const float near =
      near_tie * exact.norm().item<float>() / std::sqrt(static_cast<float>(exact.numel()));
  const auto* const ours = real.const_data_ptr<float>();
  const auto* const theirs = exact.const_data_ptr<float>();
  const auto* const gradient = incoming.const_data_ptr<float>();
  double squares = 0;
  for (std::int64_t i = 0, count = exact.numel(); i < count; ++i) {
    const int passes = int{ours[i] > low} & int{ours[i] < high};
    const int would_pass = int{theirs[i] > low} & int{theirs[i] < high};
    const int is_near = int{theirs[i] < low + near} | int{theirs[i] > high - near};
    if (((passes ^ would_pass) | (would_pass & is_near)) != 0)
      squares += double{gradient[i]} * gradient[i];
  }
  if (!(squares > 0)) return 0;
  return std::min(1.0, std::sqrt(squares) / host_floats(result).norm().item<double>());
}

bool makes_choices(const ObservedOp& op, const at::Tensor& last_result) {
  constexpr std::array<std::string_view, 8> to_whole_numbers{
      "ceil", "floor", "floor_divide", "heaviside", "round", "sgn", "sign", "trunc"};
  const std::string_view name = op.base_name();
  if (op.inputs().empty() || !op.name().starts_with("aten::") || name.starts_with("is") ||
      name.starts_with("_scaled") || name.starts_with("_embedding_bag")) {
    return false;
  }
  return at::isIntegralType(last_result.scalar_type(), /*includeBool=*/true) ||
         std::ranges::count(to_whole_numbers, name) != 0;
}

double error_from_choices(const ObservedOp& op, const OpCall& call, const at::Tensor& last_result,
                          const TwinOf& twin_of) {
  if (op.schema().is_mutable()) {
    const auto is_narrow = [](const Operand& input) { return input.tensor.element_size() < 4; };
    return std::ranges::any_of(op.inputs(), is_narrow) ? unknown_choice_error : 0;
  }
  torch::jit::Stack stack = op.arguments();
  for (c10::IValue& argument : stack) {
    if (!argument.isTensor()) continue;
    const at::Tensor real = argument.toTensor();
    if (!can_sketch(real) || !real.is_floating_point() || real.scalar_type() == at::kDouble)
      continue;
    const at::Tensor twin = twin_of(real);
    argument = jittered(twin.defined() ? twin : real);
  }
  call.op.callBoxed(stack);
  const at::Tensor& exact = stack.back().toTensor();
  if (exact.sizes() != last_result.sizes()) return unknown_choice_error;
  const auto others = exact.ne(last_result).count_nonzero().item<double>();
  return std::sqrt(others / static_cast<double>(exact.numel()));
}

}  // namespace amp_regress
