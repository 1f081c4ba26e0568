#pragma once

#include <map>
#include <optional>
#include <string>

#include "harness/diagnosis/explain.h"

namespace amp_regress {

/// Whether the last step threw, or had a non-finite loss or gradients that nothing excuses.
bool has_broken_down(const Trace& trace);

/// Tells the watch of the step, and trains it.
void watch_step(Run& run, Watch& watch, int step, Scaler scaler);

/// Reruns a subject with other settings, and remembers what came of each.
class Trials {
 public:
  Trials(const Subject& subject, const ExplainOptions& options)
      : subject_(subject), options_(options) {}

  [[nodiscard]] const Subject& subject() const { return subject_; }
  [[nodiscard]] Settings control_settings() const;

  /// From now on a run with a fault breaks down, even where its trace does not show it.
  void watch_for_faults() { watches_ = true; }

  struct Trial {
    Trace trace;  ///< It ends where it broke down.
    bool broke_down = false;
  };

  /// Null where the subject cannot take these settings.
  const Trial* run(const Settings& settings, int steps);

  /// Whether a run gets through `steps` without breaking down.
  bool survives(const Settings& settings, int steps);

  /// The control's trace, or null if it is not healthy itself.
  const Trace* control();

  /// Of a whole run; empty where the subject cannot take these settings.
  std::optional<Outcome> outcome(const Settings& settings);

  bool cures(const Settings& settings) { return outcome(settings) == Outcome::healthy; }

  /// "bf16, scaler off, 3 modules in fp32"
  [[nodiscard]] std::string describe(const Settings& settings) const;

 private:
  const Subject& subject_;
  const ExplainOptions& options_;
  bool watches_ = false;
  std::map<std::string, std::optional<Trial>> trials_;
};

}  // namespace amp_regress
