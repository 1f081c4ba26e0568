// The order of the rules, and those that weigh the control in fp32 or the shadow's findings.
#include "harness/diagnosis/causes/diagnose.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

#include "harness/diagnosis/causes/fp8_causes.h"
#include "harness/diagnosis/causes/loop_causes.h"
#include "harness/diagnosis/causes/nonfinite_causes.h"
#include "harness/diagnosis/causes/torch_messages.h"

namespace amp_regress {
namespace {

bool has_fault(const Trial* trial) { return trial != nullptr && trial->fault; }

// Up to its first number, which may be a step or a value.
bool throws_the_same(const Trace& a, const Trace& b) {
  const auto start = [](const std::string& error) {
    return error.substr(0, error.find_first_of("0123456789"));
  };
  return a.error && b.error && start(*a.error) == start(*b.error);
}

MaybeDiagnosis fails_in_fp32(const Evidence& evidence, Trials& trials) {
  if (needs_no_control(evidence, trials)) return std::nullopt;
  const Trial* const control = trials.control_run();
  if (control == nullptr || trials.control() != nullptr) return std::nullopt;
  // A control that throws proves nothing, unless that is how the loop reacts to a NaN.
  const bool reacts_to_nan =
      evidence.nonfinite && !evidence.nonfinite->swallowed_by &&
      throws_the_same(control->trace, evidence.trace) &&
      has_fault(trials.run_watched(trials.control_settings(), trials.loop().steps));
  if (control->trace.error && !reacts_to_nan) return std::nullopt;
  return Diagnosis{Cause::fails_in_fp32_too,
                   fmt::format("fp32 without a scaler fails too ({}), so mixed precision is not "
                               "the cause.",
                               name_of(outcome_of(control->trace, nullptr))),
                   evidence.nonfinite};
}

// An overflow that a later op hid is not why the loop threw.
MaybeDiagnosis threw(const Evidence& evidence, Trials& trials) {
  const auto& error = evidence.trace.error;
  if (!error || (evidence.nonfinite && !evidence.nonfinite->swallowed_by)) return std::nullopt;
  const Trial* const control = trials.control_run();
  const bool is_anywhere = control != nullptr && throws_the_same(control->trace, evidence.trace);
  return Diagnosis{
      Cause::exception,
      fmt::format("The training code threw{}: {}", is_anywhere ? ", in fp32 too" : "", *error),
      evidence.nonfinite};
}

// Such as x / 0 after a model's last call, in code that samples from it.
MaybeDiagnosis hidden_singularity(const Evidence& evidence, Trials& trials) {
  if (MaybeDiagnosis found = nonfinite_beforehand(evidence, trials)) return found;
  if (!has_fault(trials.run_watched(trials.control_settings(), trials.loop().steps))) {
    return nonfinite_result(evidence, trials);
  }
  return Diagnosis{
      Cause::fails_in_fp32_too,
      "fp32 makes a value that is not finite too, so mixed precision is not the cause.",
      evidence.nonfinite};
}

MaybeDiagnosis scale_too_low(const Evidence& evidence, Trials& trials) {
  const auto& flush = evidence.flush;
  if (!flush) return std::nullopt;
  const Scaler scaler = trials.loop().settings.scaler;
  Settings higher = trials.loop().settings;
  higher.scaler = Scaler::fixed;
  const auto cures_at = [&](double factor) {
    higher.loss_scale = factor * flush->loss_scale;
    return trials.cures(higher);
  };
  if (!cures_at(0x1p8) && !cures_at(0x1p16) && !cures_at(0x1p24)) return std::nullopt;
  return Diagnosis{
      Cause::scale_too_low,
      fmt::format("{}: the gradients are too small for fp16, and become zero.",
                  scaler == Scaler::off
                      ? "The loss is not scaled"
                      : fmt::format("The loss scale of {:g} is too low", flush->loss_scale)),
      flush};
}

MaybeDiagnosis lost_updates(const Evidence& evidence, Trials& /*trials*/) {
  const auto found = std::ranges::find_if(evidence.findings, [](const Finding& finding) {
    return finding.kind == FindingKind::lost_updates && finding.fault;
  });
  if (found == evidence.findings.end()) return std::nullopt;
  return Diagnosis{Cause::updates_rounded_away,
                   fmt::format("The updates are under half the distance between neighbouring {} "
                               "weights, so they are rounded away.",
                               found->fault->result.dtype),
                   found->fault};
}

MaybeDiagnosis first_finding(const Evidence& evidence, Trials& /*trials*/) {
  if (evidence.findings.empty()) return std::nullopt;
  const Finding& finding = evidence.findings[0];
  std::string reason = finding.text + '.';
  reason[0] = static_cast<char>(std::toupper(reason[0]));
  return Diagnosis{.cause = finding.cause, .reason = reason, .is_first_finding = true};
}

// These need no rerun to be sure of, and the first may make backward() throw.
MaybeDiagnosis mishandled_gradients(const Evidence& evidence, Trials& trials) {
  if (evidence.nonfinite || evidence.findings.empty()) return std::nullopt;
  const Cause cause = evidence.findings[0].cause;
  if (cause != Cause::autocast_cache && cause != Cause::unscaled_twice) return std::nullopt;
  const auto& error = evidence.trace.error;
  if (error && !torch_says::no_graph.is_in(*error)) return std::nullopt;
  return first_finding(evidence, trials);
}

MaybeDiagnosis lost_precision(const Evidence& evidence, Trials& trials) {
  const Precision precision = trials.loop().settings.precision;
  if (const auto& fault = evidence.measured.worst_rounding;
      fault && evidence.outcome == Outcome::diverged && !evidence.nonfinite) {
    return Diagnosis{Cause::lost_precision,
                     fmt::format("{} keeps too few digits here. From the same weights, the "
                                 "gradients end up {} away from fp32's.",
                                 fault->result.dtype, percent(fault->share)),
                     fault};
  }
  if (MaybeDiagnosis found = first_finding(evidence, trials)) return found;
  Settings in_fp32 = trials.loop().settings;
  in_fp32.precision = Precision::fp32;
  // fp32 skips no step, so after skips its health says nothing of rounding.
  if (evidence.outcome != Outcome::diverged || skipped_steps(evidence.trace) > 0 ||
      !trials.cures(in_fp32))
    return std::nullopt;
  return Diagnosis{Cause::lost_precision,
                   fmt::format("The same loop is healthy in fp32, so {} keeps too few digits. No "
                               "one op stands out.",
                               name_of(precision))};
}

}  // namespace

bool needs_no_control(const Evidence& evidence, const Trials& trials) {
  const auto& fault = evidence.nonfinite;
  if (!trials.loop().most_steps || trials.has_run_control() || !fault) return false;
  const bool fits_fp32 = fault->site.phase == Phase::forward && fault->result.dtype == "fp16" &&
                         fault->kind != FaultKind::undefined && fault->reference &&
                         std::isfinite(*fault->reference);
  // Training that explodes leaves fp16's range first, and fp32's only some steps later.
  const auto& steps = evidence.trace.steps;
  const auto has_risen = [&](const StepRecord& step) {
    return std::isfinite(step.loss) && step.loss - steps[0].loss > std::abs(steps[0].loss);
  };
  return fits_fp32 && std::ranges::none_of(steps, has_risen);
}

Diagnosis diagnose(const Evidence& evidence, Trials& trials) {
  if (evidence.outcome == Outcome::healthy) {
    const auto& fault = evidence.nonfinite;
    const bool overflowed =
        fault && fault->site.phase != Phase::backward &&
        (fault->kind == FaultKind::overflow || fault->kind == FaultKind::running_sum);
    if (fault && fault->site.phase != Phase::backward && !overflowed) {
      if (MaybeDiagnosis found = hidden_singularity(evidence, trials)) return *found;
    }
    if (!overflowed) return first_finding(evidence, trials).value_or(Diagnosis{});
    if (MaybeDiagnosis found = nonfinite_in_fp8(evidence, trials)) return *found;
    return poisoned_buffers(evidence, trials).value_or(overflow_diagnosis(*fault));
  }
  // An earlier rule explains what a later one would mistake for its own symptom.
  constexpr std::array first_rules{nonfinite_beforehand,  misused_scaler,        unfit_number,
                                   mishandled_gradients,  scaled_twice,          threw,
                                   nonfinite_in_fp8,      fails_in_fp32,         poisoned_buffers,
                                   gradients_not_cleared, overflowing_gradients, nonfinite_result};
  constexpr std::array finite_rules{changed_while_scaled, scaler_state_lost, schedule_ahead,
                                    scale_too_low,        lost_updates,      damage_in_fp8,
                                    lost_precision};
  for (const auto rule : first_rules) {
    if (MaybeDiagnosis found = rule(evidence, trials)) return *found;
  }
  if (evidence.outcome == Outcome::diverged || evidence.outcome == Outcome::stalled) {
    for (const auto rule : finite_rules) {
      if (MaybeDiagnosis found = rule(evidence, trials)) return *found;
    }
  }
  const auto& error = evidence.trace.error;
  return {Cause::unknown,
          error ? "The training code threw: " + *error : "The evidence fits no known cause.",
          evidence.nonfinite};
}

}  // namespace amp_regress
