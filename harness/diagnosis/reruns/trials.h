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

  /// From now on each whole run is watched, so that what it measures and leaves is known.
  void verify_under_watch() { watches_whole_runs_ = true; }

  /// From now on a whole run has this length, and its loss is not compared with the control's.
  void verify_over(int steps) { whole_steps_ = steps; }
  [[nodiscard]] int whole_steps() const { return whole_steps_.value_or(loop_.steps); }

  /// `base` with each of the patches that the loop offers for the wish, likeliest first.
  std::vector<Settings> patched(const Wish& wish, const Settings& base);
  [[nodiscard]] const Patch& patch(int id) const { return patches_.at(id); }

  using Trial = amp_regress::Trial;

  /// Null where the loop cannot take these settings.
  const Trial* run(const Settings& settings, int steps);

  /// The same, and watched whether or not faults count.
  const Trial* run_watched(const Settings& settings, int steps);

  /// The run by which a fix is judged.
  const Trial* whole(const Settings& settings);

  /// Whether a run gets through `steps` without breaking down.
  bool survives(const Settings& settings, int steps);

  /// The control's trace, or null if it is not healthy itself.
  const Trace* control();

  /// The control's run, healthy or not.
  const Trial* control_run() { return unwatched_control(0); }
  [[nodiscard]] bool has_run_control() const { return has_run_control_; }

  /// The same, or null if nothing has needed it.
  [[nodiscard]] const Trial* known_control() const { return known_control_; }

  /// What the control threw, if it has been run.
  [[nodiscard]] const std::optional<std::string>& control_error() const { return control_error_; }

  /// Of a whole run; empty where the loop cannot take these settings.
  std::optional<Outcome> outcome(const Settings& settings);

  /// With the control's loss; empty if that is not healthy itself.
  std::optional<LossComparison> compare(const Trace& trace);

  /// Whether each of its findings is one of the first run's, other than the one to be cured.
  [[nodiscard]] bool has_only_known_findings(const Trial& trial) const;

  bool cures(const Settings& settings) {
    return outcome(settings) == Outcome::healthy &&
           (!tolerated_findings_ || has_only_known_findings(*whole(settings)));
  }

  /// "bf16, scaler off, 3 modules in fp32"
  [[nodiscard]] std::string describe(const Settings& settings) const;

 private:
  using Names = std::vector<std::string>;
  using Key = std::tuple<std::string, Precision, Scaler, std::optional<double>, Names, std::string,
                         bool, int, int, Names, int, bool>;

  const Trial* unwatched_control(int weights_seed);
  const Trace* sound_run(int weights_seed);
  [[nodiscard]] std::optional<Trial> run_stepwise(const Settings& settings, int steps) const;

  const TrainingLoop& loop_;
  Progress on_progress_;
  bool watches_ = false;
  std::optional<std::set<std::string>> tolerated_findings_;
  bool watches_whole_runs_ = false;
  std::optional<int> whole_steps_;
  bool has_run_control_ = false;
  std::map<int, Patch> patches_;
  const Trial* known_control_ = nullptr;
  std::optional<std::string> control_error_;
  std::map<Key, std::optional<Trial>> trials_;
};

}  // namespace amp_regress
