#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "harness/trace/trace.h"

namespace amp_regress {

/// What a trace shows: the first of these that applies.
enum class Outcome : std::uint8_t {
  error,            ///< The training code threw.
  nonfinite_loss,   ///< An infinite or NaN loss.
  nonfinite_grads,  ///< Non-finite gradients that backing off cannot excuse.
  stalled,          ///< No step taken, or over a quarter of the later ones changed no weight.
  diverged,         ///< Too far from the control, or a measure that is not finite.
  healthy,
};

std::string_view name_of(Outcome outcome);

inline constexpr double default_divergence_bound = 0.2;

/// When a finite run counts as diverged from its control.
struct Divergence {
  double bound = default_divergence_bound;  ///< As a share of the control's final measure.
  /// Whether the run may trail its control by the steps that it skipped. A user's run is short and
  /// its loss falls fast, so a scaler's few routine skips would otherwise look like divergence.
  bool allows_lag = false;
};

/// The name of what a trace is judged by: its own measure, or "loss".
std::string measure_name(const Trace& trace);

/// The mean of that over the last ten steps.
double final_measure(const Trace& trace);

/// The control's final measure that `trace` is held to.
double reference_measure(const Trace& trace, const Trace& control, Divergence divergence);

/// A trace has diverged when its final measure is not finite, or is too far from the control's.
/// With no control, only the first is looked for.
Outcome outcome_of(const Trace& trace, const Trace* control, Divergence divergence = {});

}  // namespace amp_regress
