#pragma once

#include <optional>

#include "harness/device/op_hook.h"
#include "harness/diagnosis/fault_finder.h"
#include "harness/diagnosis/margins.h"
#include "harness/diagnosis/scaler_tracker.h"
#include "harness/diagnosis/site_tracker.h"
#include "harness/diagnosis/small_values.h"
#include "harness/diagnosis/step_sample.h"
#include "harness/diagnosis/watch.h"

namespace amp_regress {

/// The parts of a Watch, each of which sees every op.
class Watch::Observations {
 public:
  SiteTracker sites;
  ScalerTracker scaler;
  FaultFinder faults{sites, scaler};
  Margins margins;
  SmallValues small_values;
  std::optional<Fault> unfit_number;  ///< The latest op with a number beyond its tensor's format.
  StepSample* sample = nullptr;       ///< Gets the ops too, while it is set.

 private:
  friend Watch;

  void note_start(const OpCall& call);
  void note(const OpCall& call);
  void end_step();

  std::optional<ObservedOp> running_;
  std::optional<int> first_step_;
  std::optional<OpObserver> observer_;
};

}  // namespace amp_regress
