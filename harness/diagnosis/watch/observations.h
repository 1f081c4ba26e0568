#pragma once

#include <functional>
#include <optional>

#include "harness/diagnosis/findings/finding_search.h"
#include "harness/diagnosis/observed/scaler_tracker.h"
#include "harness/diagnosis/observed/site_tracker.h"
#include "harness/diagnosis/watch/fault_finder.h"
#include "harness/diagnosis/watch/margins.h"
#include "harness/diagnosis/watch/postponed_ops.h"
#include "harness/diagnosis/watch/watch.h"
#include "harness/dispatch/op_hook.h"

namespace amp_regress {

/// The parts of a Watch, each of which sees every op.
class Watch::Observations {
 public:
  explicit Observations(const WatchOptions& options)
      : allow(options.allow),
        sites(options.names_models, options.rank),
        readings(options.defers_cpu) {
    if (options.reads_once_a_step) postponed_.emplace(readings);
  }

  AllowList allow;
  SiteTracker sites;
  ScalerTracker scaler;
  FaultFinder faults{sites, scaler, allow};
  Margins margins;
  Readings readings;
  FindingSearch findings{sites, readings};
  std::optional<Fault> unfit_number;  ///< The latest op with a number beyond its tensor's format.
  int schedule_lead = 0;  ///< The skipped steps on which the loop has moved its schedule on.

  /// For the trace of a run. One is called ahead of the shadow, and the other after it.
  std::function<void(const ObservedOp&)> before_op;
  std::function<void(const ObservedOp&, const OpCall&)> after_op;

 private:
  friend Watch;

  void note_start(const OpCall& call);
  void note(const OpCall& call);
  void end_scalers_step();
  void end_step();
  void judge_values(const ObservedOp& op);
  /// Reads what the device holds, and judges the ops that have waited for it.
  void catch_up();
  [[nodiscard]] std::vector<Finding> findings_so_far(bool allowed);

  std::optional<ObservedOp> running_;
  std::optional<PostponedOps> postponed_;
  std::optional<int> first_step_;
  std::optional<OpObserver> observer_;
};

}  // namespace amp_regress
