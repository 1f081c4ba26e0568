#include "harness/diagnosis/shadow/probes.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// As `.float()` or `.cpu()` does after the model.
bool takes_result(const WideOp& op) {
  return op.is_cast() && op.inputs()[0].element_size() == 2 && !op.inputs()[0].requires_grad();
}

bool makes_integers(const WideOp& op) {
  return op.traits().role == Role::to_whole ||
         (op.is_cast() &&
          at::isIntegralType(op.results().at(0).scalar_type(), /*includeBool=*/false));
}

// As in `indices + offsets`, whose result has the offsets' 16 bits.
bool shifts_integers(const ObservedOp& observed, const WideOp& op) {
  const auto is_integer_tensor = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().dim() > 0 &&
           at::isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/false);
  };
  return op.traits().role == Role::add && op.rounding() &&
         std::ranges::any_of(observed.arguments(), is_integer_tensor);
}

}  // namespace

void Probes::note_exact(const WideOp& op) {
  const auto is_activation = [&](const at::Tensor& input) {
    return exact_activations_.find(input) != nullptr;
  };
  const bool is_in_network = op.traits().product || op.traits().name == "embedding" ||
                             std::ranges::any_of(op.inputs(), is_activation);
  for (const at::Tensor& result : op.results()) {
    if (is_in_network && can_have_twin(result)) exact_activations_[result] = true;
  }
}

void Probes::gauge_inputs(const ObservedOp& observed, WideOp& op, Stage stage) {
  const OpTraits& traits = op.traits();
  const auto place = [&] { return places_.place_of(observed, traits.role); };
  if (sites_.phase() == Phase::update) {
    if (traits.name.ends_with("sqrt") && op.written() == 0) gauges_.measure_step_sizes(op);
    return;
  }
  const bool is_forward = sites_.phase() == Phase::forward;
  const bool decides = traits.treatment == Treatment::decision;
  const bool compares = is_forward && decides && !op.results().at(0).is_floating_point();
  const bool tests_suspects = (decides || traits.name == "relu") && ledger_.has_suspects();
  if (compares || tests_suspects || traits.name == "sgn") gauges_.measure_decisions(op, place());
  if (!is_forward) return;
  if (traits.treatment == Treatment::ranking) {
    gauges_.measure_choices(op, place(), sites_.is_in_module());
  }
  if (makes_integers(op)) gauges_.measure_integers(op.inputs()[0], place());
  if (makes_integers(op) && op.is_cast() && op.results()[0].element_size() <= 2) {
    gauges_.measure_wraps(op.inputs()[0], op.results()[0].scalar_type(), places_);
  }
  if (stage == Stage::inference && !sites_.is_in_module() && takes_result(op)) {
    gauges_.measure_level(op.inputs()[0], place());
  }
}

bool Probes::casts_data(const WideOp& op) {
  if (!op.is_cast() || !op.rounding() || is_fp8(*op.rounding())) return false;
  const at::Tensor& input = op.inputs()[0];
  return !input.requires_grad() && twins_.find(input) == nullptr &&
         exact_activations_.find(input) == nullptr;
}

// As in `policy_logps - reference_logps`, which has one value for each example.
bool Probes::subtracts_evaluations(const WideOp& op) {
  const auto is_evaluation = [&](const at::Tensor& input) {
    const Twin* const twin = twins_.find(input);
    return twin != nullptr && twin->follows_product && input.dim() < 2;
  };
  return op.traits().role == Role::sub && op.written() == 0 && op.inputs().size() == 2 &&
         at::GradMode::is_enabled() && op.inputs()[0].requires_grad() &&
         std::ranges::all_of(op.inputs(), is_evaluation) &&
         !op.inputs()[0].is_alias_of(op.inputs()[1]);
}

void Probes::gauge_result(const ObservedOp& observed, const WideOp& op,
                          const std::vector<Source>& inputs, Stage stage) {
  const at::Tensor& result = op.results()[0];
  const Role role = op.traits().role;
  const auto place = [&] { return places_.place_of(observed, role); };
  if (stage != Stage::setting_up && casts_data(op)) gauges_.measure_features(result, place());
  if (subtracts_evaluations(op)) gauges_.measure_margin(op.inputs()[0], result, place());
  if ((role == Role::exponential || role == Role::div) && at::GradMode::is_enabled() &&
      places_[place()].shows_disagreement.value_or(true)) {
    gauges_.measure_ratio(result, place(), places_);
  }
  if (shifts_integers(observed, op))
    gauges_.measure_integers(result, place(), /*are_positions=*/true);
  const bool may_evaluate = stage != Stage::training || !at::GradMode::is_enabled();
  if (may_evaluate && !sites_.is_in_module() && !op.builds_graph()) {
    gauges_.measure_result(result, inputs, place(), stage);
  }
}

}  // namespace amp_regress
