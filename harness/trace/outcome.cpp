#include "harness/trace/outcome.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

namespace amp_regress {
namespace {

// A dynamic scaler may skip many steps while it finds its scale, so those do not count.
bool has_stalled(const Trace& trace) {
  const auto first_taken = std::ranges::find(trace.steps, false, &StepRecord::skipped);
  if (first_taken == trace.steps.end()) return true;
  const std::span later(first_taken + 1, trace.steps.end());
  const auto idle = std::ranges::count_if(
      later, [](const StepRecord& step) { return step.skipped || !step.changed_weights; });
  return 4 * idle > std::ssize(later);
}

double mean_of_last_ten(std::span<const StepRecord> steps) {
  const auto last = steps.last(std::min<std::size_t>(10, steps.size()));
  double sum = 0;
  for (const StepRecord& step : last) sum += step.measure.value_or(step.loss);
  return sum / static_cast<double>(last.size());
}

}  // namespace

std::string_view name_of(Outcome outcome) {
  constexpr std::array<std::string_view, 6> names{"error",   "nonfinite_loss", "nonfinite_grads",
                                                  "stalled", "diverged",       "healthy"};
  return names.at(static_cast<std::size_t>(outcome));
}

std::string measure_name(const Trace& trace) {
  return trace.measure.empty() ? "loss" : trace.measure;
}

double final_measure(const Trace& trace) { return mean_of_last_ten(trace.steps); }

double reference_measure(const Trace& trace, const Trace& control, Divergence divergence) {
  const double value = final_measure(trace);
  double nearest = final_measure(control);
  std::span<const StepRecord> steps(control.steps);
  for (int lag = divergence.allows_lag ? skipped_steps(trace) : 0; lag > 0 && steps.size() > 1;
       --lag) {
    steps = steps.first(steps.size() - 1);
    const double earlier = mean_of_last_ten(steps);
    if (std::abs(earlier - value) < std::abs(nearest - value)) nearest = earlier;
  }
  return nearest;
}

Outcome outcome_of(const Trace& trace, const Trace* control, Divergence divergence) {
  if (trace.error) return Outcome::error;
  if (first_bad_loss_step(trace)) return Outcome::nonfinite_loss;
  if (first_bad_grad_step(trace)) return Outcome::nonfinite_grads;
  if (has_stalled(trace)) return Outcome::stalled;
  const double value = final_measure(trace);
  if (!std::isfinite(value)) return Outcome::diverged;
  if (control == nullptr) return Outcome::healthy;
  const double reference = reference_measure(trace, *control, divergence);
  const bool is_close = std::abs(value - reference) <= divergence.bound * std::abs(reference);
  return is_close ? Outcome::healthy : Outcome::diverged;
}

}  // namespace amp_regress
