#pragma once

#include "harness/trace/trace.h"

namespace amp_regress::test {

/// A falling loss under a steady dynamic scaler.
inline Trace healthy_trace(int steps = 40) {
  Trace trace{.id = "demo/emu_a100/fp16/none/dynamic",
              .settings = {{"seed", "0"}},
              .environment = {{"libtorch", "2.10.0"}},
              .modules = {"body", "head"},
              .state_digest = 99};
  for (int i = 0; i < steps; ++i) {
    trace.steps.push_back({.loss = 2 - 0.01 * i,
                           .grad_norm = 5,
                           .grad_max = 1,
                           .module_norms = {3, 4},
                           .loss_scale = 1024,
                           .digest = static_cast<std::uint64_t>(i)});
  }
  return trace;
}

/// The gradients overflow to `value` at `step`, which is skipped, and the scale halves after it.
inline Trace with_skip(Trace trace, int step, double value) {
  StepRecord& record = trace.steps[step];
  record.grad_norm = record.grad_max = record.module_norms[0] = value;
  record.skipped = true;
  record.changed_weights = false;
  for (std::size_t later = step + 1; later < trace.steps.size(); ++later)
    trace.steps[later].loss_scale /= 2;
  return trace;
}

}  // namespace amp_regress::test
