#include "harness/diagnosis/causes/diagnose.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <ranges>

#include "harness/diagnosis/causes/fp8_causes.h"
#include "harness/diagnosis/causes/torch_messages.h"

namespace amp_regress {
namespace {

using MaybeDiagnosis = std::optional<Diagnosis>;

// No GradScaler grows by this much in one step, unless it was made anew.
constexpr double largest_scale_growth = 8;

std::string_view tensor_name(const std::string& state_name) {
  return std::string_view(state_name).substr(state_name.find('.') + 1);
}

MaybeDiagnosis nonfinite_beforehand(const Evidence& evidence, Trials& /*trials*/) {
  const auto& fault = evidence.nonfinite;
  const bool came_in = fault && fault->kind == FaultKind::came_in && !fault->inputs.empty() &&
                       fault->inputs[0].range.nonfinite() > 0;
  if (const auto& state = evidence.nonfinite_state) {
    const std::string& name = state->inputs[0].name;
    return Diagnosis{Cause::nonfinite_state,
                     fmt::format("{} was not finite before the first step, so the fault lies "
                                 "earlier. Start from an earlier checkpoint.",
                                 name),
                     came_in && fault->inputs[0].name == name ? fault : state};
  }
  if (!came_in) return std::nullopt;
  const std::string& name = fault->inputs[0].name;
  if (name.find('.') != std::string::npos) {
    return Diagnosis{Cause::nonfinite_state,
                     fmt::format("{} was not finite before any op here computed it.", name), fault};
  }
  return Diagnosis{Cause::nonfinite_input,
                   "An input was not finite when it reached the model. Look at the data, and at "
                   "what prepares it.",
                   fault};
}

MaybeDiagnosis misused_scaler(const Evidence& evidence, Trials& trials) {
  const auto& error = evidence.trace.error;
  if (!error || !is_dynamic(trials.loop().settings.scaler)) return std::nullopt;
  if (torch_says::scaler_not_updated.is_in(*error)) {
    return Diagnosis{Cause::scaler_misused,
                     "The scaler is used again after scaler.step(optimizer), with no "
                     "scaler.update() between. Call that at the end of every step."};
  }
  if (torch_says::scaler_never_stepped.is_in(*error)) {
    return Diagnosis{Cause::scaler_misused,
                     "scaler.update() is called, but the scaler has not stepped the optimiser. "
                     "Call scaler.step(optimizer) in place of optimizer.step()."};
  }
  if (torch_says::fp16_gradients.is_in(*error) && !evidence.fp16_parameter.empty()) {
    return Diagnosis{Cause::fp16_parameters,
                     fmt::format("Trainable parameters such as {} are in fp16, and the scaler "
                                 "refuses to unscale their gradients.",
                                 tensor_name(evidence.fp16_parameter))};
  }
  if (!torch_says::unscaled_already.is_in(*error)) return std::nullopt;
  return Diagnosis{Cause::unscaled_twice,
                   "The gradients are unscaled a second time within one step. Unscale once, after "
                   "the last micro-batch."};
}

MaybeDiagnosis unfit_number(const Evidence& evidence, Trials& /*trials*/) {
  const auto& error = evidence.trace.error;
  const auto& fault = evidence.unfit_number;
  if (!error || !fault || !torch_says::number_does_not_fit.is_in(*error)) return std::nullopt;
  const double number = fault->reference.value_or(0);
  return Diagnosis{number < 0 ? Cause::mask_overflow : Cause::result_too_large,
                   fmt::format("{} was given {:g}, which fp16 cannot hold, and threw. Take the "
                               "value from torch.finfo of the tensor's dtype.",
                               fault->site.op, number),
                   fault};
}

// In fp32, dividing the scale out has to give the gradients of an unscaled loss.
MaybeDiagnosis scaled_twice(const Evidence& evidence, Trials& trials) {
  Settings scaled = trials.loop().settings;
  if (scaled.scaler == Scaler::off) return std::nullopt;
  // A first loss that is not finite owes nothing to a scale, unless multiplying by one did it.
  if (const auto& fault = evidence.nonfinite; fault && first_bad_loss_step(evidence.trace) == 0 &&
                                              !fault->site.op.starts_with("aten::mul")) {
    return std::nullopt;
  }
  scaled.precision = Precision::fp32;
  const auto first_norm = [&](const Settings& settings) {
    const Trials::Trial* const trial = trials.run(settings, 1);
    const bool has_step = trial != nullptr && !trial->trace.steps.empty();
    return has_step ? trial->trace.steps[0].grad_norm : std::nan("");
  };
  const double ratio = first_norm(scaled) / first_norm({.gpu = scaled.gpu});
  if (!std::isfinite(ratio) || ratio < 1.5) return std::nullopt;
  return Diagnosis{Cause::scaled_twice,
                   fmt::format("The loss is scaled twice. With the scaler's own scale divided "
                               "out, the gradients are still {:.0f} times too large, in fp32 too.",
                               ratio),
                   evidence.nonfinite};
}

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

Diagnosis overflow_diagnosis(const Fault& fault) {
  const std::string& dtype = fault.result.dtype;
  const std::string hidden = fault.swallowed_by ? " A later op hides it." : "";
  if (fault.kind == FaultKind::running_sum) {
    return {Cause::running_sum_overflow,
            fmt::format("A running sum overflowed {}, although the result, {:.5g}, fits.{}", dtype,
                        fault.reference.value_or(0), hidden),
            fault};
  }
  return {Cause::result_too_large,
          fmt::format("The result is too large for {}, which ends at {:.5g}.{}", dtype, fault.limit,
                      hidden),
          fault};
}

// A sum that is spread over several ops, as in an all-reduce, overflows in one whose own result is
// too large. Only the finished gradients show that it need not have.
MaybeDiagnosis overflowing_partial_sum(const Fault& fault, const Evidence& evidence,
                                       Trials& trials) {
  if (!evidence.parameter_sizes.contains(fault.result.range.count)) return std::nullopt;
  const std::string& op = fault.site.op;
  const Trace* const control = trials.control();
  if (control == nullptr || (op != "aten::add" && op != "aten::add_" && op != "aten::sum")) {
    return std::nullopt;
  }
  const auto step = static_cast<std::size_t>(fault.site.step - trials.loop().first_step);
  if (step >= control->steps.size()) return std::nullopt;
  const double largest = control->steps[step].grad_max;
  if (!(largest < fault.limit)) return std::nullopt;
  return Diagnosis{Cause::running_sum_overflow,
                   fmt::format("A running sum of gradients overflowed {}, although the finished "
                               "gradients fit: in fp32 they reach {:.5g}.",
                               fault.result.dtype, largest),
                   fault};
}

// Skipped steps in which nothing overflowed can only have found an earlier step's infinities.
MaybeDiagnosis gradients_not_cleared(const Evidence& evidence, Trials& trials) {
  const auto& overflow = evidence.skipped_overflow;
  const auto& steps = evidence.trace.steps;
  if (evidence.nonfinite || !overflow) return std::nullopt;
  const auto later = steps | std::views::drop(overflow->site.step - trials.loop().first_step + 1);
  const auto is_stale = [](const StepRecord& step) {
    return step.skipped && !std::isfinite(step.grad_norm);
  };
  if (later.size() < 2 || !std::ranges::all_of(later, is_stale)) return std::nullopt;
  return Diagnosis{
      Cause::gradients_not_cleared,
      fmt::format(
          "Nothing overflows after step {}, yet the gradients stay non-finite, and every step is "
          "skipped. Call optimizer.zero_grad() in every step, also after a skipped one.",
          overflow->site.step),
      overflow};
}

MaybeDiagnosis overflowing_gradients(const Evidence& evidence, Trials& trials) {
  const TrainingLoop& loop = trials.loop();
  const auto& fault = stalls_by_skipping(evidence) ? evidence.skipped_overflow : evidence.nonfinite;
  if (!fault || (fault->kind != FaultKind::overflow && fault->kind != FaultKind::running_sum)) {
    return std::nullopt;
  }
  if (fault->site.phase != Phase::backward) return std::nullopt;
  if (fault->swallowed_by && is_dynamic(loop.settings.scaler)) {
    return Diagnosis{Cause::overflow_hidden,
                     fmt::format("The gradients overflowed, and {} made them finite before the "
                                 "scaler could see it. So the step was taken, and the scale never "
                                 "backed off.",
                                 fault->swallowed_by->op),
                     fault};
  }
  Settings unscaled = loop.settings;
  unscaled.scaler = Scaler::fixed;
  unscaled.loss_scale = 1;
  if (fault->loss_scale > 1 && trials.survives(unscaled, fault->site.step - loop.first_step + 1)) {
    if (is_backing_off(evidence)) {
      return Diagnosis{
          Cause::scaler_backing_off,
          fmt::format("Nothing is wrong yet: the scaler is still backing off, and has reached "
                      "{:g}. Run more steps, or start from a lower init_scale.",
                      fault->loss_scale)};
    }
    return Diagnosis{Cause::scale_too_high,
                     fmt::format("The {}loss scale of {:g} is too high: the gradients overflow {} "
                                 "with it, and fit without.",
                                 loop.settings.scaler == Scaler::fixed ? "fixed " : "",
                                 fault->loss_scale, fault->result.dtype),
                     fault};
  }
  if (fault->kind == FaultKind::running_sum) return overflow_diagnosis(*fault);
  if (MaybeDiagnosis found = overflowing_partial_sum(*fault, evidence, trials)) return found;
  return Diagnosis{Cause::gradients_too_large,
                   fmt::format("The gradients are too large for {} at any useful loss scale: they "
                               "overflow even at a scale of 1.",
                               fault->result.dtype),
                   fault};
}

MaybeDiagnosis poisoned_buffers(const Evidence& evidence, Trials& /*trials*/) {
  const auto& steps = evidence.trace.steps;
  const bool trains_on = !steps.empty() && std::isfinite(steps.back().loss);
  if (evidence.poisoned_buffer.empty() || !evidence.nonfinite || !trains_on) return std::nullopt;
  return Diagnosis{Cause::poisoned_buffers,
                   fmt::format("An overflow reached the buffer {}. Skipping the step protects the "
                               "parameters, but not the buffers, and evaluation uses them.",
                               tensor_name(evidence.poisoned_buffer)),
                   evidence.nonfinite};
}

std::string singularity_in(const Fault& fault) {
  std::string text = fmt::format(
      "A value rounded to zero, or to one, ahead of {}, which has no finite result there. In a run "
      "in fp32 it does not.",
      fault.site.op);
  for (const TensorFacts& input : fault.inputs | std::views::reverse) {
    if (input.range.lowest != 0 && input.range.highest != 0) continue;
    text += fmt::format(" Its input {} holds a zero.", input.name);
    if (input.dtype == "fp16") text += " In fp16, so is any eps below 3e-08.";
    break;
  }
  return text;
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

MaybeDiagnosis nonfinite_result(const Evidence& evidence, Trials& trials) {
  if (!evidence.nonfinite) return std::nullopt;
  const Fault& fault = *evidence.nonfinite;
  // Only a control that stays finite shows that rounding made it so.
  if (fault.kind == FaultKind::undefined && trials.control_error()) return std::nullopt;
  if (fault.kind == FaultKind::mask_overflow) {
    return Diagnosis{Cause::mask_overflow,
                     fmt::format("A finite mask is too large for {} and became -inf. A row that is "
                                 "masked throughout then has nothing finite left.",
                                 fault.result.dtype),
                     fault};
  }
  if (fault.kind == FaultKind::undefined) {
    return Diagnosis{Cause::rounded_to_singularity, singularity_in(fault), fault};
  }
  if (fault.kind == FaultKind::came_in) return std::nullopt;
  if (fault.site.phase == Phase::update) {
    if (MaybeDiagnosis found = overflowing_partial_sum(fault, evidence, trials)) return found;
  }
  return overflow_diagnosis(fault);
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

MaybeDiagnosis changed_while_scaled(const Evidence& evidence, Trials& trials) {
  Settings in_fp32 = trials.loop().settings;
  in_fp32.precision = Precision::fp32;
  if (!evidence.early_change || trials.cures(in_fp32)) return std::nullopt;
  return Diagnosis{Cause::changed_while_scaled,
                   fmt::format("The gradients are clipped or otherwise changed while they are "
                               "still {:g} times too large, and only then unscaled. fp32 with the "
                               "same scaler fails too.",
                               evidence.early_change->loss_scale),
                   evidence.early_change};
}

MaybeDiagnosis scaler_state_lost(const Evidence& evidence, Trials& trials) {
  const auto& steps = evidence.trace.steps;
  for (std::size_t i = 1; i < steps.size() && is_dynamic(trials.loop().settings.scaler); ++i) {
    if (steps[i].loss_scale < largest_scale_growth * steps[i - 1].loss_scale) continue;
    return Diagnosis{Cause::scaler_state_lost,
                     fmt::format("The loss scale jumps from {:g} to {:g} at step {}. The scaler "
                                 "has lost its state, as after a resume without it, and skips "
                                 "steps while it backs off again.",
                                 steps[i - 1].loss_scale, steps[i].loss_scale,
                                 trials.loop().first_step + static_cast<int>(i))};
  }
  return std::nullopt;
}

// Most loops do this, and it seldom matters. So a remedy for it has to cure the run.
MaybeDiagnosis schedule_ahead(const Evidence& evidence, Trials& trials) {
  if (evidence.schedule_lead == 0) return std::nullopt;
  const auto& remedies = trials.loop().remedies;
  const auto own =
      std::ranges::find(remedies, name_of(Cause::advanced_on_skipped_step), &Remedy::only_for);
  if (own != remedies.end()) {
    Settings held = trials.loop().settings;
    held.remedy = own->name;
    if (!trials.cures(held)) return std::nullopt;
  }
  return Diagnosis{Cause::advanced_on_skipped_step,
                   fmt::format("The schedule moves on when the scaler skips a step, so it ends {} "
                               "steps ahead of the optimiser.",
                               evidence.schedule_lead)};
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
