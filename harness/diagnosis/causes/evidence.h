#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/diagnosis/observed/site_tracker.h"
#include "harness/diagnosis/reruns/trials.h"
#include "harness/diagnosis/watch/headroom.h"

namespace amp_regress {

/// What the loop's own run showed while it was watched.
struct Evidence {
  Trace trace;
  Outcome outcome = Outcome::healthy;
  Headroom headroom;
  Measured measured;
  std::vector<ModuleWork> modules;
  std::vector<Finding> findings;
  std::vector<Finding> allowed_findings;
  std::optional<LossComparison> losses;  ///< Beside the control's, where that was run.

  std::optional<Fault> nonfinite_state;  ///< Before the first step.
  std::optional<Fault> nonfinite;
  std::optional<Fault> allowed;  ///< The first that the allow list set aside.
  std::optional<Fault> unfit_number;
  std::optional<Fault> skipped_overflow;
  std::optional<Fault> flush;
  std::optional<Fault> early_change;  ///< To gradients that were still scaled.

  std::set<std::int64_t> parameter_sizes;
  int schedule_lead = 0;        ///< The skipped steps on which the schedule moved on.
  std::string poisoned_buffer;  ///< Non-finite at the end, while every parameter is finite.
  std::string fp16_parameter;   ///< A trainable one, at the end.
};

/// Whether it stalled because the scaler skipped its steps, with no fault besides.
bool stalls_by_skipping(const Evidence& evidence);

/// Whether the scaler has skipped every step so far, and is still on its way to a lower scale.
bool is_backing_off(const Evidence& evidence);

/// A weight or optimiser state that is non-finite before any op has run.
std::optional<Fault> first_nonfinite_in(const State& state, const Watch& watch);

/// Of a run that has ended, with its state as it left it. The outcome is judged without a control.
Evidence evidence_from(const Watch& watch, const Trace& trace, const State& state);

/// Trains the loop with its own settings, unless that run has been `watched` already, and compares
/// it with fp32.
Evidence gather_evidence(Trials& trials, std::optional<Evidence> watched);

}  // namespace amp_regress
