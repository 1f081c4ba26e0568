#include "harness/trace/divergence.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

namespace amp_regress {
namespace {

// Student's t at 0.9995, for 1 to 5 degrees of freedom.
constexpr std::array student_t{636.62, 31.599, 12.924, 8.610, 6.869};

// A fifth of the final loss, or half of what the control has learnt if that is less, as it is in
// fine-tuning. Never under 2% of the loss, which rounding the outputs can cost, nor under 0.5% of
// where it began: near zero, ratios mean nothing.
double gap_that_matters(const Trace& control, double reference) {
  Trace start{.measure = control.measure};
  const std::size_t count = std::clamp<std::size_t>(control.steps.size() / 2, 1, 10);
  start.steps.assign(control.steps.begin(), control.steps.begin() + static_cast<int>(count));
  const double first = final_measure(start);
  const double learnt = std::abs(first - final_measure(control));
  // A loss such as a policy gradient's is 0 by construction, and only its gradient has a size.
  const double by_rounding = 0x1p-8 * control.steps[0].grad_norm;
  if (std::max(std::abs(first), std::abs(reference)) < by_rounding) return by_rounding;
  const double large = std::min(default_divergence_bound * std::abs(reference), learnt / 2);
  return std::max({large, 0.02 * std::abs(reference), 0.005 * std::abs(first)});
}

// A run that skips a step never learns that batch, and so takes another path than any of the sound
// runs. Two such paths differ by the noise of their batches: three standard errors of it.
double gap_by_skipping(const Trace& control) {
  const std::size_t count = std::min<std::size_t>(control.steps.size(), 10);
  const auto measure_at = [&](std::size_t step) {
    return control.steps[step].measure.value_or(control.steps[step].loss);
  };
  double squares = 0;
  for (std::size_t i = control.steps.size() - count + 1; i < control.steps.size(); ++i) {
    squares += std::pow(measure_at(i) - measure_at(i - 1), 2);
  }
  return count < 2 ? 0 : 3 * std::sqrt(squares / static_cast<double>(count * (count - 1)));
}

// Half the width of the interval that one more value falls in.
double prediction_interval(const std::vector<double>& values, double mean) {
  const auto count = static_cast<double>(values.size());
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return student_t.at(values.size() - 2) * std::sqrt(squares / (count - 1) * (1 + 1 / count));
}

}  // namespace

LossComparison compare_losses(const Trace& trace, const Trace& control, Divergence divergence) {
  const double reference = reference_measure(trace, control, divergence);
  return {.value = final_measure(trace),
          .reference = reference,
          .allowed_gap = divergence.bound * std::abs(reference),
          .sound_runs = 0,
          .has_diverged = outcome_of(trace, &control, divergence) == Outcome::diverged};
}

LossComparison compare_losses(const Trace& trace, const Trace& control, const SoundRun& sound_run) {
  LossComparison result{.value = final_measure(trace),
                        .reference = reference_measure(trace, control, {.allows_lag = true})};
  const double gap = result.value - result.reference;
  result.allowed_gap = gap_that_matters(control, result.reference);
  // A policy gradient's loss scatters around 0, and each run samples other actions.
  const auto [lowest, highest] = std::ranges::minmax(control.steps, {}, &StepRecord::loss);
  const bool is_around_zero = lowest.loss < 0 && highest.loss > 0;
  if (skipped_steps(trace) > 0 || is_around_zero) {
    result.allowed_gap = std::max(result.allowed_gap, gap_by_skipping(control));
  }
  result.has_diverged = !(std::abs(gap) <= result.allowed_gap);

  std::vector<double> gaps{0};
  for (int seed = 1; result.has_diverged && seed <= std::ssize(student_t); ++seed) {
    const Trace* const other = sound_run(seed);
    if (other == nullptr) continue;
    gaps.push_back(final_measure(*other) - final_measure(control));
    result.sound_runs = static_cast<int>(gaps.size());
    // However the remaining runs turned out, the interval would be at least this wide.
    if (std::abs(gap) <= 1.5 * std::abs(gaps.back())) {
      result.allowed_gap = 1.5 * std::abs(gaps.back());
      result.has_diverged = false;
    }
  }
  if (!result.has_diverged || gaps.size() < 2) return result;
  const double mean = std::reduce(gaps.begin(), gaps.end()) / static_cast<double>(gaps.size());
  const double reach = prediction_interval(gaps, mean) + (gap > 0 ? mean : -mean);
  result.allowed_gap = std::max(result.allowed_gap, reach);
  result.has_diverged = !(std::abs(gap) <= result.allowed_gap);
  return result;
}

std::string describe(const LossComparison& comparison, const std::string& measure) {
  std::string text = fmt::format("final {} {:.4g}, in fp32 {:.4g}", measure, comparison.value,
                                 comparison.reference);
  if (comparison.sound_runs > 1) {
    text += fmt::format("; {} sound runs allow a gap of {:.2g}", comparison.sound_runs,
                        comparison.allowed_gap);
  } else if (comparison.has_diverged) {
    text += fmt::format("; the gap may be {:.2g}", comparison.allowed_gap);
  }
  return text;
}

}  // namespace amp_regress
