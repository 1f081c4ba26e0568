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

/// The mean of the last ten losses.
double final_loss(const Trace& trace);

/// The name of what a trace is judged by: its own measure, or "loss".
std::string measure_name(const Trace& trace);

/// The mean of that over the last ten steps.
double final_measure(const Trace& trace);

/// A trace has diverged when its final measure is not finite, or is off by more than `bound` times
/// the control's. With no control, only the first is looked for.
Outcome outcome_of(const Trace& trace, const Trace* control,
                   double bound = default_divergence_bound);

}  // namespace amp_regress
