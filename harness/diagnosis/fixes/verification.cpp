#include "harness/diagnosis/fixes/verification.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <tuple>

namespace amp_regress {
namespace {

// The shadow needs two steps to blame a line, and an optimiser's state first changes in the second.
constexpr int fewest_steps = 4;
constexpr double work_of_any_step = 1e6;
// About a third of a second of a watched step, on one core.
constexpr double work_of_a_costly_step = 1e9;

std::optional<double> error_in(const Measured& measured) {
  return measured.gradient_error ? measured.gradient_error : measured.output_error;
}

double share_in_low_precision(const std::vector<ModuleWork>& modules) {
  double low = 0;
  double total = 0;
  for (const ModuleWork& module : modules) {
    low += module.in_low_precision;
    total += module.multiply_adds;
  }
  return total == 0 ? 0 : low / total;
}

// A loss scale that is too low overflows nothing, and shows only in the loss.
bool only_loss_tells_a_cure(const Evidence& evidence) {
  const auto& fault = evidence.nonfinite;
  return evidence.outcome == Outcome::diverged || evidence.outcome == Outcome::stalled ||
         (fault && fault->site.phase == Phase::backward && fault->loss_scale > 1);
}

std::string what_has_gone(const Fix& fix, const Evidence& evidence) {
  if (evidence.nonfinite) return "the fault is gone";
  if (evidence.trace.error) return "nothing is raised";
  if (evidence.outcome == Outcome::diverged) return "the loss is back with fp32's";
  if (evidence.outcome == Outcome::stalled) return "the steps are taken";
  std::string text =
      evidence.findings.size() == 1 ? "the finding is gone" : "all findings are gone";
  if (!fix.remaining.empty()) text = "the first finding is gone";
  // The errors of the gradients and the outputs do not show these.
  const Effect* const effect = evidence.findings.empty() ? nullptr : &evidence.findings[0].effect;
  if (effect != nullptr && effect->on == EffectOn::choices) {
    text += fmt::format(" (it changed {} of the choices)", percent(effect->error));
  } else if (!evidence.findings.empty() && evidence.findings[0].kind == FindingKind::lost_updates) {
    text += fmt::format(" ({} of the updates were lost)", percent(evidence.findings[0].size));
  }
  return text;
}

std::string result_of(const Fix& fix, const Evidence& evidence) {
  const std::string gone = what_has_gone(fix, evidence);
  const char* const subject = fix.is_training ? "gradient" : "output";
  const double after = fix.error_after.value_or(0);
  const std::string now = after < 1e-5 ? "0%" : percent(after);
  // An error that was not measured before, or has hardly moved, is only stated.
  if (fix.error_before && after < *fix.error_before / 2 && *fix.error_before >= 1e-5) {
    return fmt::format("{}, and the {} error falls from {} to {}", gone, subject,
                       percent(*fix.error_before), now);
  }
  return fix.error_after ? fmt::format("{}, and the {} error is {}", gone, subject, now) : gone;
}

}  // namespace

int steps_to_verify(const TrainingLoop& loop, const Evidence& evidence) {
  const auto& fault = evidence.nonfinite;
  if (!loop.most_steps || only_loss_tells_a_cure(evidence)) return loop.steps;
  // A harmless overflow may come long before the one that ends the run.
  int failed_at = first_bad_step(evidence.trace).value_or(-1);
  if (fault) failed_at = std::max(failed_at, fault->site.step - loop.first_step);
  if (evidence.trace.error) failed_at = static_cast<int>(evidence.trace.steps.size());
  const int most = failed_at < 0 ? loop.steps : *loop.most_steps;
  for (const Finding& finding : evidence.findings) {
    failed_at = std::max(failed_at, finding.site.step - loop.first_step);
  }
  return failed_at < 0 ? loop.steps : std::min(most, std::max(fewest_steps, 2 * (failed_at + 1)));
}

void settle_length(const Evidence& evidence, Trials& trials) {
  const TrainingLoop& loop = trials.loop();
  if (loop.propose) trials.verify_under_watch();
  if (!loop.most_steps || only_loss_tells_a_cure(evidence)) return;
  const int steps = steps_to_verify(loop, evidence);
  // Some damage needs many steps to show, though its line is known from the first.
  if (!evidence.nonfinite && evidence.outcome == Outcome::healthy) {
    if (steps == loop.steps) return;
    const Trial* const unchanged = trials.run_watched(loop.settings, steps);
    const auto shows = [&](const Finding& finding) {
      return unchanged != nullptr &&
             std::ranges::count(unchanged->findings, identity_of(finding), identity_of) != 0;
    };
    if (!std::ranges::all_of(evidence.findings, shows)) return;
  }
  trials.verify_over(steps);
}

double work_per_step(const Evidence& evidence) {
  double total = 0;
  for (const ModuleWork& module : evidence.modules) total += module.multiply_adds;
  return work_of_any_step + total / std::max(1.0, static_cast<double>(evidence.trace.steps.size()));
}

bool are_trials_costly(const Evidence& evidence) {
  return work_per_step(evidence) > work_of_a_costly_step;
}

Fix verified(Fix fix, const Settings& settings, const Evidence& evidence, Trials& trials) {
  const TrainingLoop& loop = trials.loop();
  const Trial& trial = *trials.whole(settings);
  fix.steps = trial.trace.steps;
  fix.verified_steps = static_cast<int>(trial.trace.steps.size());
  // A script that raised in its first forward pass had not shown that it trains.
  fix.is_training = loop.is_training || trial.measured.gradient_error;
  if (settings.patch != 0) {
    const Patch& patch = trials.patch(settings.patch);
    fix.change = patch.change;
    fix.patch = patch.diff;
    fix.command = patch.command;
    fix.pytorch = patch.setup;
    fix.file = patch.file;
    fix.line = patch.line;
  }
  if (!fix.change.empty()) fix.change[0] = static_cast<char>(std::toupper(fix.change[0]));
  fix.is_intercepted = loop.propose && settings.patch == 0 && fix.kind != "other_gpu";
  fix.remaining = trial.findings;
  if (!loop.propose) return fix;

  // A step that is not finite has no error to speak of.
  if (!evidence.nonfinite) fix.error_before = error_in(evidence.measured);
  fix.error_after = error_in(trial.measured);
  if (fix.error_before && !fix.error_after) fix.error_after = 0;  // Nothing is rounded any more.
  fix.result = result_of(fix, evidence);
  if (fix.kind == "fp32_lines") {
    fix.multiply_add_share = std::max(
        0.0, share_in_low_precision(evidence.modules) - share_in_low_precision(trial.modules));
  }
  return fix;
}

void rank_fixes(std::vector<Fix>& fixes, Precision precision) {
  std::ranges::stable_sort(fixes, {}, [=](const Fix& fix) {
    const bool widens_most = fix.kind != "bf16_modules" && fix.multiply_add_share > 0.5;
    // Switching TF32 off costs hardly more than widening most products, and changes less.
    const bool is_switch = fix.kind == "fp32" && precision == Precision::tf32;
    return std::tuple(fix.kind == "fp32" && !is_switch, fix.kind == "other_gpu",
                      fix.remaining.size(), widens_most, is_switch);
  });
}

}  // namespace amp_regress
