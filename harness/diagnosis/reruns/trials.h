#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "harness/diagnosis/reruns/training_loop.h"

namespace amp_regress {

/// Whether the last step threw, or had a non-finite loss or gradients that nothing excuses.
bool has_broken_down(const Trace& trace);

/// Without a watch, only the trace can show that the run broke down.
Trial trial_of(const Trace& trace, const Watch* watch);

/// Tells the watch of the step, and trains it.
void watch_step(Run& run, Watch& watch, int step, Scaler scaler);

/// Reruns a loop with other settings, and remembers what came of each.
class Trials {
 public:
  /// Called as each trial starts, with a few words on it.
  using Progress = std::function<void(const std::string&)>;

  Trials(const TrainingLoop& loop, Progress on_progress)
      : loop_(loop), on_progress_(std::move(on_progress)) {}

  [[nodiscard]] const TrainingLoop& loop() const { return loop_; }
  [[nodiscard]] Settings control_settings() const;

  /// From now on a run with a fault breaks down, even where its trace does not show it.
  void watch_for_faults() { watches_ = true; }

  /// From now on a cure also has to remove the first of these, and to add none.
  void watch_for_findings(const std::vector<Finding>& findings);

  /// Calls `call` once, ahead of the next trial that has not been run yet.
  void before_next_run(std::function<void()> call) { before_next_run_ = std::move(call); }

  using Trial = amp_regress::Trial;

  /// Null where the loop cannot take these settings.
  const Trial* run(const Settings& settings, int steps);

  /// The same, and watched whether or not faults count.
  const Trial* run_watched(const Settings& settings, int steps);

  /// Whether a run gets through `steps` without breaking down.
  bool survives(const Settings& settings, int steps);

  /// The control's trace, or null if it is not healthy itself.
  const Trace* control();

  /// What the control threw, if it has been run.
  [[nodiscard]] const std::optional<std::string>& control_error() const { return control_error_; }

  /// Of a whole run; empty where the loop cannot take these settings.
  std::optional<Outcome> outcome(const Settings& settings);

  /// With the control's loss; empty if that is not healthy itself.
  std::optional<LossComparison> compare(const Trace& trace);

  /// The finding that keeps a whole run from being a cure; else null.
  const FindingMark* finding_left_by(const Settings& settings);

  bool cures(const Settings& settings) {
    return outcome(settings) == Outcome::healthy && finding_left_by(settings) == nullptr;
  }

  /// The length of the shortest whole run that was healthy. A script may end ahead of its steps.
  [[nodiscard]] int healthy_steps() const { return healthy_steps_.value_or(loop_.steps); }

  /// "bf16, scaler off, 3 modules in fp32"
  [[nodiscard]] std::string describe(const Settings& settings) const;

 private:
  using Names = std::vector<std::string>;
  using Key = std::tuple<std::string, Precision, Scaler, std::optional<double>, Names, std::string,
                         bool, Names, int, Names, int, bool>;

  const Trace* sound_run(int weights_seed);
  [[nodiscard]] std::optional<Trial> run_stepwise(const Settings& settings, int steps) const;

  const TrainingLoop& loop_;
  Progress on_progress_;
  std::function<void()> before_next_run_;
  bool watches_ = false;
  std::optional<std::set<std::string>> tolerated_findings_;
  std::optional<int> healthy_steps_;
  std::optional<std::string> control_error_;
  std::map<Key, std::optional<Trial>> trials_;
};

}  // namespace amp_regress
