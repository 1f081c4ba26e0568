#include "harness/trace/comparison.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/io/digest.h"
#include "harness/trace/outcome.h"

namespace amp_regress {
namespace {

using Found = std::optional<TraceDifference>;

std::string text_of(double value) { return std::isnan(value) ? "nan" : fmt::format("{}", value); }

std::string text_of(std::optional<int> step) { return step ? std::to_string(*step) : "none"; }

std::string quantity_name(std::size_t index, const Trace& trace) {
  if (index == first_module_quantity + trace.modules.size()) return trace.measure;
  if (index >= first_module_quantity) {
    return "gradient norm of " + trace.modules[index - first_module_quantity];
  }
  return std::array{"loss", "gradient norm", "largest gradient"}.at(index);
}

TraceDifference differing(int step, std::string quantity, std::string actual, std::string reference,
                          std::string detail = "") {
  return {.step = step,
          .quantity = fmt::format("{} at step {}", quantity, step),
          .actual = std::move(actual),
          .reference = std::move(reference),
          .detail = std::move(detail)};
}

std::string module_that_moved_most(const Trace& actual, const Trace& reference, int step) {
  const std::vector<double>& ours = actual.steps[step].module_norms;
  const std::vector<double>& theirs = reference.steps[step].module_norms;
  std::string description;
  double largest = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const double distance = relative_distance(ours[i], theirs[i]);
    if (distance <= largest) continue;
    largest = distance;
    description = fmt::format("the gradient norm of {} moved most, from {} to {}",
                              actual.modules[i], text_of(theirs[i]), text_of(ours[i]));
  }
  return description;
}

// Among the first `count` quantities: a non-finite value ahead of any finite distance.
Found value_beyond(const Trace& actual, const Trace& reference, int step,
                   const std::vector<double>& bounds, std::size_t count) {
  const std::vector<double> ours = quantities_of(actual.steps[step]);
  const std::vector<double> theirs = quantities_of(reference.steps[step]);
  for (const bool nonfinite_only : {true, false}) {
    for (std::size_t q = 0; q < count; ++q) {
      const double distance = relative_distance(ours[q], theirs[q]);
      if (distance <= bounds[q] || (nonfinite_only && std::isfinite(distance))) continue;
      std::vector<std::string> details;
      if (bounds[q] > 0 && std::isfinite(distance)) {
        details.push_back(fmt::format("off by {:.2g}, tolerance {:.2g}", distance, bounds[q]));
      }
      const std::string module = module_that_moved_most(actual, reference, step);
      if (q < first_module_quantity && !module.empty()) details.push_back(module);
      return differing(step, quantity_name(q, actual), text_of(ours[q]), text_of(theirs[q]),
                       fmt::to_string(fmt::join(details, "; ")));
    }
  }
  return std::nullopt;
}

struct SkipCounts {
  int actual = 0;
  int reference = 0;
};

Found step_beyond(const Trace& actual, const Trace& reference, int step,
                  const StepTolerance& tolerance, SkipCounts skips) {
  const StepRecord& ours = actual.steps[step];
  const StepRecord& theirs = reference.steps[step];
  const bool same_scale = relative_distance(ours.loss_scale, theirs.loss_scale) == 0;
  const double doublings = std::abs(std::log2(ours.loss_scale / theirs.loss_scale));
  if (!same_scale && (std::isnan(doublings) || doublings > tolerance.scale_doublings)) {
    return differing(step, "loss scale", text_of(ours.loss_scale), text_of(theirs.loss_scale));
  }
  // Where the scalers may be out of step, one run overflows while the other does not.
  const bool skips_fit = std::abs(skips.actual - skips.reference) <= tolerance.skips;
  const bool out_of_step = (ours.skipped || theirs.skipped) && skips_fit &&
                           (ours.skipped != theirs.skipped || !same_scale);
  if (Found found = value_beyond(actual, reference, step, tolerance.bounds,
                                 out_of_step ? 1 : tolerance.bounds.size())) {
    return found;
  }
  if (!skips_fit) {
    return differing(step, "the count of skipped steps", std::to_string(skips.actual),
                     std::to_string(skips.reference));
  }
  if (tolerance.bounds[0] == 0 && ours.changed_weights != theirs.changed_weights) {
    return differing(step, "the update", ours.changed_weights ? "effective" : "without effect",
                     theirs.changed_weights ? "an effective one" : "one without effect");
  }
  return std::nullopt;
}

Found event_beyond(std::string quantity, std::optional<int> actual, std::optional<int> reference,
                   const StepRange& range) {
  if (range.contains(actual)) return std::nullopt;
  return TraceDifference{
      .step = std::min(actual.value_or(StepRange::never), reference.value_or(StepRange::never)),
      .quantity = std::move(quantity),
      .actual = text_of(actual),
      .reference = text_of(reference)};
}

Found ending_differs(const Trace& actual, const Trace& reference, const StepRange& bad_loss) {
  const int common = static_cast<int>(std::min(actual.steps.size(), reference.steps.size()));
  if (actual.error.has_value() != reference.error.has_value()) {
    return differing(common, "the error", actual.error.value_or("none"),
                     reference.error.value_or("none"));
  }
  // A run ends at its first bad loss, so that step's spread is the length's too.
  const Trace& shorter = std::ssize(actual.steps) == common ? actual : reference;
  if (actual.steps.size() == reference.steps.size() ||
      (first_bad_loss_step(shorter) == common - 1 && bad_loss.earliest != bad_loss.latest)) {
    return std::nullopt;
  }
  return TraceDifference{.step = common,
                         .quantity = "the number of steps",
                         .actual = std::to_string(actual.steps.size()),
                         .reference = std::to_string(reference.steps.size())};
}

Found earliest(std::initializer_list<Found> candidates) {
  Found first;
  for (const Found& candidate : candidates) {
    if (candidate && (!first || candidate->step < first->step)) first = candidate;
  }
  return first;
}

}  // namespace

std::optional<TraceDifference> first_difference(const Trace& actual, const Trace& reference,
                                                const Tolerance& tolerance) {
  if (actual.modules != reference.modules) {
    return TraceDifference{.quantity = "the list of modules",
                           .actual = fmt::to_string(fmt::join(actual.modules, " ")),
                           .reference = fmt::to_string(fmt::join(reference.modules, " "))};
  }
  if (actual.measure != reference.measure) {
    return TraceDifference{.quantity = "the measure",
                           .actual = measure_name(actual),
                           .reference = measure_name(reference)};
  }
  Found in_steps;
  SkipCounts skips;
  for (int step = 0;
       step < std::min(std::ssize(actual.steps), std::ssize(reference.steps)) && !in_steps;
       ++step) {
    skips.actual += actual.steps[step].skipped ? 1 : 0;
    skips.reference += reference.steps[step].skipped ? 1 : 0;
    in_steps = step_beyond(actual, reference, step, tolerance.steps[step], skips);
  }
  return earliest({in_steps, ending_differs(actual, reference, tolerance.first_bad_loss_step),
                   event_beyond("the first bad loss step", first_bad_loss_step(actual),
                                first_bad_loss_step(reference), tolerance.first_bad_loss_step),
                   event_beyond("the first bad gradient step", first_bad_grad_step(actual),
                                first_bad_grad_step(reference), tolerance.first_bad_grad_step)});
}

std::optional<TraceDifference> first_difference(const Trace& actual, const Trace& reference) {
  const int common = static_cast<int>(std::min(actual.steps.size(), reference.steps.size()));
  Found in_bits;
  for (int step = 0; step < common && !in_bits; ++step) {
    const std::uint64_t ours = actual.steps[step].digest;
    const std::uint64_t theirs = reference.steps[step].digest;
    if (ours != theirs)
      in_bits = differing(step, "the gradients' digest", to_hex(ours), to_hex(theirs));
  }
  Found first =
      earliest({first_difference(actual, reference, uniform_tolerance(reference, 0)), in_bits});
  if (!first && actual.error != reference.error) {
    first = differing(common, "the error", actual.error.value_or(""), reference.error.value_or(""));
  }
  if (!first && actual.state_digest != reference.state_digest) {
    first = TraceDifference{.step = common,
                            .quantity = "the final state's digest",
                            .actual = to_hex(actual.state_digest),
                            .reference = to_hex(reference.state_digest),
                            .detail = "it covers weights, buffers, optimiser, EMA and scaler"};
  }
  if (first && first->step > 0) {
    first->detail += first->detail.empty() ? "" : "; ";
    first->detail += first->step == 1 ? "step 0 matches exactly"
                                      : fmt::format("steps 0-{} match exactly", first->step - 1);
  }
  return first;
}

std::string describe(const TraceDifference& difference, std::string_view reference_name) {
  return fmt::format("{} is {}, {} has {}{}{}", difference.quantity, difference.actual,
                     reference_name, difference.reference, difference.detail.empty() ? "" : "; ",
                     difference.detail);
}

std::vector<std::string> changes_between(const Properties& before, const Properties& after) {
  std::set<std::string> keys;
  for (const Properties* properties : {&before, &after}) {
    for (const auto& [key, value] : *properties) keys.insert(key);
  }
  std::vector<std::string> changes;
  for (const std::string& key : keys) {
    const auto value_in = [&](const Properties& properties) {
      return properties.contains(key) ? properties.at(key) : "none";
    };
    if (value_in(before) == value_in(after)) continue;
    changes.push_back(fmt::format("{} {} -> {}", key, value_in(before), value_in(after)));
  }
  return changes;
}

}  // namespace amp_regress
