#include "harness/diagnosis/reruns/trials.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "harness/diagnosis/watch/observations.h"

namespace amp_regress {

bool has_broken_down(const Trace& trace) {
  if (trace.error || trace.steps.empty()) return trace.error.has_value();
  const Trace last{.steps = {trace.steps.back()}};
  return first_bad_step(last).has_value();
}

Trial trial_of(const Trace& trace, const Watch* watch) {
  Trial trial{.trace = trace, .fault = watch == nullptr ? std::nullopt : watch->first_fault()};
  trial.broke_down = trial.fault || trace.error || first_bad_step(trace);
  if (watch == nullptr) return trial;
  trial.modules = watch->observations().sites.modules();
  trial.findings = watch->findings();
  trial.measured = watch->measured();
  return trial;
}

void watch_step(Run& run, Watch& watch, int step, Scaler scaler) {
  watch.begin_step(step);
  watch.name_tensors(run.state());
  watch.set_loss_scale(run.loss_scale(), is_dynamic(scaler));
  run.step(&watch);
}

Settings Trials::control_settings() const {
  return {.gpu = loop_.settings.gpu, .is_control = true};
}

const Trial* Trials::run(const Settings& settings, int steps) {
  // The binding names every member, so that a new one cannot be left out of the key.
  const auto& [gpu, precision, scaler, scale, in_fp32, remedy, is_control, patch, seed, in_bf16] =
      settings;
  const auto [entry, is_new] =
      trials_.try_emplace(Key(gpu.id, precision, scaler, scale, in_fp32, remedy, is_control, patch,
                              seed, in_bf16, steps, watches_));
  std::optional<Trial>& trial = entry->second;
  if (!is_new) return trial ? &*trial : nullptr;

  on_progress_(fmt::format("{} step{} of {}", steps, steps == 1 ? "" : "s", describe(settings)));
  trial =
      loop_.run_whole ? loop_.run_whole(settings, steps, watches_) : run_stepwise(settings, steps);
  if (trial && settings.is_control && settings.weights_seed == 0) {
    has_run_control_ = true;
    control_error_ = trial->trace.error;
  }
  return trial ? &*trial : nullptr;
}

const Trial* Trials::run_watched(const Settings& settings, int steps) {
  const bool watched = std::exchange(watches_, true);
  const Trial* const trial = run(settings, steps);
  watches_ = watched;
  return trial;
}

const Trial* Trials::whole(const Settings& settings) {
  const auto for_steps = [&](int steps) {
    return watches_whole_runs_ ? run_watched(settings, steps) : run(settings, steps);
  };
  const Trial* const trial = for_steps(whole_steps());
  // A scaler may spend all of a short run on finding its scale, and Kahan's sum on filling up.
  const bool is_too_short = trial != nullptr && whole_steps() < loop_.steps && !trial->broke_down &&
                            outcome_of(trial->trace, nullptr) == Outcome::stalled;
  return is_too_short ? for_steps(loop_.steps) : trial;
}

std::vector<Settings> Trials::patched(const Wish& wish, const Settings& base) {
  std::vector<Settings> all;
  for (const Patch& patch : loop_.propose ? loop_.propose(wish) : std::vector<Patch>()) {
    all.emplace_back(base).patch = patch.id;
    patches_.insert_or_assign(patch.id, patch);
  }
  return all;
}

std::optional<Trial> Trials::run_stepwise(const Settings& settings, int steps) const {
  const std::unique_ptr<Run> run = loop_.new_run(settings);
  if (!run) return std::nullopt;
  std::optional<Watch> watch;
  if (watches_) watch.emplace(loop_.watch_options);
  bool broke_down = has_broken_down(run->trace());
  for (int i = 0; i < steps && !broke_down; ++i) {
    watch ? watch_step(*run, *watch, loop_.first_step + i, settings.scaler) : run->step(nullptr);
    broke_down = has_broken_down(run->trace()) || (watch && watch->first_fault());
  }
  return trial_of(run->trace(), watch ? &*watch : nullptr);
}

bool Trials::survives(const Settings& settings, int steps) {
  const Trial* const trial = run(settings, steps);
  return trial != nullptr && !trial->broke_down;
}

void Trials::watch_for_findings(const std::vector<Finding>& findings) {
  watches_ = true;
  tolerated_findings_.emplace();
  for (const Finding& finding : findings | std::views::drop(1)) {
    tolerated_findings_->insert(identity_of(finding));
  }
}

bool Trials::has_only_known_findings(const Trial& trial) const {
  return std::ranges::all_of(trial.findings, [&](const Finding& finding) {
    return tolerated_findings_ && tolerated_findings_->contains(identity_of(finding));
  });
}

std::optional<LossComparison> Trials::compare(const Trace& trace) {
  const Trace* const reference = loop_.is_training ? control() : nullptr;
  if (reference == nullptr) return std::nullopt;
  if (!loop_.measures_divergence) return compare_losses(trace, *reference, loop_.divergence);
  return compare_losses(trace, *reference, [this](int seed) { return sound_run(seed); });
}

const Trace* Trials::control() { return sound_run(0); }

const Trial* Trials::unwatched_control(int weights_seed) {
  Settings settings = control_settings();
  settings.weights_seed = weights_seed;
  const bool watched = std::exchange(watches_, false);
  const Trial* const trial = run(settings, loop_.steps);
  watches_ = watched;
  if (weights_seed == 0) known_control_ = trial;
  return trial;
}

const Trace* Trials::sound_run(int weights_seed) {
  const Trial* const trial = unwatched_control(weights_seed);
  const bool is_sound = trial != nullptr && outcome_of(trial->trace, nullptr) == Outcome::healthy;
  return is_sound ? &trial->trace : nullptr;
}

std::optional<Outcome> Trials::outcome(const Settings& settings) {
  const Trial* const trial = whole(settings);
  if (trial == nullptr) return std::nullopt;
  const Outcome alone = outcome_of(trial->trace, nullptr);
  if (alone != Outcome::healthy) return alone;
  if (trial->broke_down) return Outcome::nonfinite_loss;  // A later op hid it from the trace.
  // A loop whose layers are fp32 is its own control, with whatever casts a patch has removed.
  const bool has_control = settings.patch == 0 || loop_.settings.precision != Precision::fp32;
  const auto losses = whole_steps_ || !has_control ? std::nullopt : compare(trial->trace);
  return losses && losses->has_diverged ? Outcome::diverged : Outcome::healthy;
}

std::string Trials::describe(const Settings& settings) const {
  if (settings.weights_seed != 0) {
    return fmt::format("fp32 from slightly other weights ({})", settings.weights_seed);
  }
  if (settings.is_control) return "the fp32 control";
  if (settings.patch != 0) return fmt::format("a patch to {}", patch(settings.patch).change);
  std::string text =
      fmt::format("{}, scaler {}", name_of(settings.precision), name_of(settings.scaler));
  if (settings.loss_scale) text += fmt::format(" at {}", *settings.loss_scale);
  if (settings.gpu.id != loop_.settings.gpu.id) text += ", on " + settings.gpu.id;
  if (!settings.remedy.empty()) text += ", with " + settings.remedy;
  const auto add_modules = [&](const std::vector<std::string>& modules, std::string_view format) {
    if (modules.empty()) return;
    text += fmt::format(
        ", {} in {}", modules.size() == 1 ? modules[0] : fmt::format("{} modules", modules.size()),
        format);
  };
  add_modules(settings.fp32_modules, "fp32");
  add_modules(settings.bf16_modules, "bf16");
  return text;
}

}  // namespace amp_regress
