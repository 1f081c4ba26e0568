#include "harness/diagnosis/causes/nonfinite_causes.h"

#include <fmt/format.h>

#include <cmath>
#include <ranges>

#include "harness/diagnosis/causes/torch_messages.h"

namespace amp_regress {
namespace {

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

}  // namespace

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

}  // namespace amp_regress
