#include "harness/compare/judge/drift.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/compare/judge/allowances.h"
#include "harness/compare/judge/origin.h"
#include "harness/compare/judge/passes.h"

namespace amp_regress {
namespace {

bool is_result(const ProbePair& pair) { return pair.a->is_outermost && !pair.a->is_evaluation; }

double gap_share_of(const ProbePair& pair) {
  return pair.distance.size > 0 ? pair.gap() / pair.distance.size : 0;
}

// To first order, the loss moves by no more than the gradient's norm times the weights' distance.
double loss_bound(const PairedStep& step, const ProbePair& loss) {
  const double slope = std::max(step.a.gradient_norm, step.b.gradient_norm);
  const double size = std::max({std::abs(step.a.loss), std::abs(step.b.loss), 1.0});
  const double choices = std::hypot(step.a.choice_error, step.b.choice_error);
  return allowances::update_gain * slope * distance_over(step.pairs(ProbeKind::weight)).apart +
         allowances::gaps * loss.gap() +
         size * (allowances::least_for_drifted_outputs + allowances::decisions * choices);
}

RunDifference sudden(const PairedStep& step, const ProbePair& pair, double allowed, double noise) {
  const bool is_output = pair.a->kind == ProbeKind::output;
  const std::string name = step.names.shown(pair.name());
  RunDifference found = step.difference_at(
      pair, is_output ? "forward" : "backward", is_output ? "output" : "gradient",
      fmt::format("The {} of {} differs by {}. The drift of the steps before explains up to {}.",
                  is_output ? "output" : "gradient", name.empty() ? "the model" : name,
                  share_text(pair.distance.relative()), share_text(allowed)));
  found.allowed = allowed;
  place_at_origin(found, step, pair, origin_of(step, pair, pair.distance.relative(), noise));
  return found;
}

}  // namespace

Drift::Key Drift::key_of(const Probe& probe, std::string_view name) {
  return {probe.kind, name, probe.site.op, probe.turn};
}

std::optional<RunDifference> Drift::judge_sources(const PairedStep& step) const {
  const auto was_steady = [&](const Probe& probe, std::string_view name) {
    return !(probe.is_evaluation && step.a.trains) && steady_.contains(key_of(probe, name));
  };
  for (const ProbeKind kind : {ProbeKind::input, ProbeKind::draw}) {
    for (const ProbePair& pair : step.pairs(kind)) {
      // An input may come from the model by way of NumPy, and drift with it.
      const bool may_have_drifted = kind == ProbeKind::input &&
                                    pair.a->sketch.shapes == pair.b->sketch.shapes &&
                                    pair.distance.relative() < allowances::least_for_drifted_inputs;
      if (was_steady(*pair.a, pair.name()) && !may_have_drifted &&
          !are_a_rounding_apart(pair.a->sketch, pair.b->sketch)) {
        return other_values_in(step, pair);
      }
    }
  }
  if (step.is_thinned()) return std::nullopt;
  const auto& of_a = step.only_in_a(ProbeKind::draw);
  const auto& of_b = step.only_in_b(ProbeKind::draw);
  if (of_a.empty() == of_b.empty()) return std::nullopt;
  const bool in_a = of_b.empty();
  for (const Probe* probe : in_a ? of_a : of_b) {
    if (!was_steady(*probe, in_a ? probe->site.name : step.names.as_in_a(probe->site.name)))
      continue;
    RunDifference found{.step = step.number, .phase = "forward", .kind = "random", .is_in_a = in_a};
    found.text = fmt::format(
        "Only {} draws random numbers here, as both did a step earlier. Is "
        "the other's model still in eval mode?",
        in_a ? 'A' : 'B');
    (in_a ? found.a : found.b) = step.place_of(*probe);
    return found;
  }
  return std::nullopt;
}

std::optional<RunDifference> Drift::judge(const PairedStep& step) const {
  const auto& outputs = step.pairs(ProbeKind::output);
  const double choices =
      allowances::decisions * std::hypot(step.a.choice_error, step.b.choice_error);
  const double weights = distance_over(step.pairs(ProbeKind::weight)).relative();
  const double growth = allowances::growth * std::max(1.0, weights / std::max(in_weights_, 1e-30));
  for (const ProbePair& result : outputs) {
    if (!in_outputs_ || !is_result(result)) continue;
    const double allowed = growth * *in_outputs_ + allowances::gaps * gap_share_of(result) +
                           allowances::least_for_drifted_outputs + choices;
    if (result.distance.relative() <= allowed) continue;
    const auto first = std::ranges::find_if(outputs, [&](const ProbePair& pair) {
      return !pair.a->is_evaluation && pair.distance.relative() > allowed;
    });
    return sudden(step, *first, allowed, *in_outputs_);
  }
  for (const ProbePair& loss : step.pairs(ProbeKind::loss)) {
    const bool is_finite_in_one = std::isfinite(step.a.loss) != std::isfinite(step.b.loss);
    const double factor = common_factor(step.pairs(ProbeKind::gradient));
    const double apart =
        std::min(std::abs(step.a.loss - step.b.loss), std::abs(step.a.loss - factor * step.b.loss));
    const bool is_known = !step.is_thinned() && step.only_in_a(ProbeKind::weight).empty();
    const bool has_jumped =
        is_known && steady_.contains(key_of(*loss.a, "")) && apart > loss_bound(step, loss);
    if (!is_finite_in_one && !has_jumped) continue;
    RunDifference found = step.difference_at(
        loss, "forward", "loss",
        fmt::format("The loss is {:.6g} in A and {:.6g} in B, which is more than the drift of the "
                    "weights explains.",
                    step.a.loss, step.b.loss));
    place_at_origin(found, step, loss, {});
    return found;
  }
  const auto& gradients = step.pairs(ProbeKind::applied_gradient);
  const double allowed = growth * in_gradients_ + allowances::least_for_drifted_gradients + choices;
  if (!in_outputs_ || step.a.is_skipped || distance_over(gradients).relative() <= allowed) {
    return std::nullopt;
  }
  return sudden(step,
                *std::ranges::max_element(gradients, {}, [](auto& x) { return x.distance.apart; }),
                allowed, in_gradients_);
}

void Drift::remember(const PairedStep& step, bool has_drifted) {
  is_swayed_ = is_swayed_ || (step.a.bits != step.b.bits &&
                              (step.a.has_swayed_choice || step.b.has_swayed_choice));
  steady_.clear();
  for (const ProbeKind kind : {ProbeKind::input, ProbeKind::draw}) {
    for (const ProbePair& pair : step.pairs(kind)) {
      if (are_a_rounding_apart(pair.a->sketch, pair.b->sketch)) {
        steady_.insert(key_of(*pair.a, pair.name()));
      }
    }
  }
  // A loss may be reported on another scale, or with a constant added, and train the same.
  for (const ProbePair& loss : step.pairs(ProbeKind::loss)) {
    if (std::abs(step.a.loss - step.b.loss) <= loss_bound(step, loss)) {
      steady_.insert(key_of(*loss.a, ""));
    }
  }
  if (!has_drifted || step.a.is_skipped) return;
  in_weights_ = std::max(in_weights_, distance_over(step.pairs(ProbeKind::weight)).relative());
  in_gradients_ =
      std::max({in_gradients_, distance_over(step.pairs(ProbeKind::applied_gradient)).relative(),
                step.a.mask_error, step.b.mask_error});
  in_outputs_ = in_outputs_.value_or(0);
  for (const ProbePair& pair : step.pairs(ProbeKind::output)) {
    if (is_result(pair)) in_outputs_ = std::max(*in_outputs_, pair.distance.relative());
  }
}

}  // namespace amp_regress
