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
  Trial trial{.trace = trace, .has_fault = watch != nullptr && watch->first_fault()};
  trial.broke_down = trial.has_fault || trace.error || first_bad_step(trace);
  if (watch == nullptr) return trial;
  trial.modules = watch->observations().sites.modules();
  for (const Finding& finding : watch->findings()) trial.findings.push_back(mark_of(finding));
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
  const auto& [gpu, precision, scaler, scale, in_fp32, remedy, is_control, lines, seed, in_bf16] =
      settings;
  const auto [entry, is_new] =
      trials_.try_emplace(Key(gpu.id, precision, scaler, scale, in_fp32, remedy, is_control, lines,
                              seed, in_bf16, steps, watches_));
  std::optional<Trial>& trial = entry->second;
  if (!is_new) return trial ? &*trial : nullptr;

  if (const auto call = std::exchange(before_next_run_, nullptr)) call();
  on_progress_(fmt::format("{} step{} of {}", steps, steps == 1 ? "" : "s", describe(settings)));
  trial =
      loop_.run_whole ? loop_.run_whole(settings, steps, watches_) : run_stepwise(settings, steps);
  if (trial && settings.is_control && settings.weights_seed == 0)
    control_error_ = trial->trace.error;
  return trial ? &*trial : nullptr;
}

const Trial* Trials::run_watched(const Settings& settings, int steps) {
  const bool watched = std::exchange(watches_, true);
  const Trial* const trial = run(settings, steps);
  watches_ = watched;
  return trial;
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
    tolerated_findings_->insert(mark_of(finding).identity);
  }
}

const FindingMark* Trials::finding_left_by(const Settings& settings) {
  const Trial* const trial = tolerated_findings_ ? run(settings, loop_.steps) : nullptr;
  if (trial == nullptr) return nullptr;
  const auto left = std::ranges::find_if(trial->findings, [&](const FindingMark& mark) {
    return !tolerated_findings_->contains(mark.identity);
  });
  return left == trial->findings.end() ? nullptr : &*left;
}

std::optional<LossComparison> Trials::compare(const Trace& trace) {
  const Trace* const reference = control();
  if (reference == nullptr) return std::nullopt;
  if (!loop_.measures_divergence) return compare_losses(trace, *reference, loop_.divergence);
  return compare_losses(trace, *reference, [this](int seed) { return sound_run(seed); });
}

const Trace* Trials::control() { return sound_run(0); }

const Trace* Trials::sound_run(int weights_seed) {
  Settings settings = control_settings();
  settings.weights_seed = weights_seed;
  const bool watched = std::exchange(watches_, false);
  const Trial* const trial = run(settings, loop_.steps);
  watches_ = watched;
  const bool is_sound = trial != nullptr && outcome_of(trial->trace, nullptr) == Outcome::healthy;
  return is_sound ? &trial->trace : nullptr;
}

std::optional<Outcome> Trials::outcome(const Settings& settings) {
  const Trial* const trial = run(settings, loop_.steps);
  if (trial == nullptr) return std::nullopt;
  const Outcome alone = outcome_of(trial->trace, nullptr);
  if (alone != Outcome::healthy) return alone;
  if (trial->broke_down) return Outcome::nonfinite_loss;  // A later op hid it from the trace.
  if (const auto losses = compare(trial->trace); losses && losses->has_diverged) {
    return Outcome::diverged;
  }
  healthy_steps_ = std::min(healthy_steps(), static_cast<int>(trial->trace.steps.size()));
  return Outcome::healthy;
}

std::string Trials::describe(const Settings& settings) const {
  if (settings.weights_seed != 0) {
    return fmt::format("fp32 from slightly other weights ({})", settings.weights_seed);
  }
  if (settings.is_control) return "the fp32 control";
  std::string text =
      fmt::format("{}, scaler {}", name_of(settings.precision), name_of(settings.scaler));
  if (settings.loss_scale) text += fmt::format(" at {}", *settings.loss_scale);
  if (settings.gpu.id != loop_.settings.gpu.id) text += ", on " + settings.gpu.id;
  if (!settings.remedy.empty()) text += ", with " + settings.remedy;
  if (const std::size_t lines = settings.fp32_lines.size(); lines > 0) {
    text += fmt::format(", {} line{} in fp32", lines, lines == 1 ? "" : "s");
  }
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
