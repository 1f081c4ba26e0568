#include "harness/diagnosis/causes/loop_causes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "harness/diagnosis/causes/torch_messages.h"

namespace amp_regress {
namespace {

// No GradScaler grows by this much in one step, unless it was made anew.
constexpr double largest_scale_growth = 8;

}  // namespace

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

}  // namespace amp_regress
