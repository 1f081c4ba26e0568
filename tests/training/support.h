#pragma once

#include "harness/training/trainer.h"

namespace amp_regress::test {

inline const TrainerOptions mixed{.precision = Precision::fp16, .scaler = Scaler::dynamic};

inline Trace train(Trainer& trainer, std::size_t steps, Trace trace = {}) {
  trace.modules = trainer.modules();
  trace.measure = trainer.measure();
  while (trace.steps.size() < steps) trace.steps.push_back(trainer.step());
  trace.state_digest = digest_of(trainer.state());
  return trace;
}

}  // namespace amp_regress::test
