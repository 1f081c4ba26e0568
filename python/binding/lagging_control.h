#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "harness/trace/outcome.h"

namespace amp_regress {

/// The control, cut off where its final loss is nearest to `trace`'s, by at most the steps that
/// `trace` skipped. A user's run is short and its loss falls fast, so a scaler's few routine skips
/// would otherwise look like divergence.
inline Trace lagging_control(const Trace& trace, Trace control) {
  const auto distance = [&] { return std::abs(final_loss(control) - final_loss(trace)); };
  const Trace whole = control;
  std::size_t best_length = control.steps.size();
  double least = distance();
  for (int lag = skipped_steps(trace); lag > 0 && control.steps.size() > 1; --lag) {
    control.steps.pop_back();
    if (distance() < least) {
      least = distance();
      best_length = control.steps.size();
    }
  }
  control.steps.assign(whole.steps.begin(),
                       whole.steps.begin() + static_cast<std::ptrdiff_t>(best_length));
  return control;
}

}  // namespace amp_regress
