#pragma once

#include <cstdint>
#include <string_view>

#include "harness/trace/trace.h"

namespace amp_regress {

/// What a trace shows: the first of these that applies.
enum class Outcome : std::uint8_t {
  error,            ///< The training code threw.
  nonfinite_loss,   ///< An infinite or NaN loss.
  nonfinite_grads,  ///< Non-finite gradients that backing off cannot excuse.
  stalled,          ///< No step taken, or over a quarter of the later ones changed no weight.
  diverged,         ///< Finite numbers, too far from the control.
  healthy,
};

std::string_view name_of(Outcome outcome);

inline constexpr double default_divergence_bound = 0.2;

/// The mean of the last ten losses.
double final_loss(const Trace& trace);

/// A trace has diverged when its final loss is off by more than `bound` times the control's. With
/// no control, divergence is not looked for.
Outcome outcome_of(const Trace& trace, const Trace* control,
                   double bound = default_divergence_bound);

}  // namespace amp_regress
