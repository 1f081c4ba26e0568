#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "harness/diagnosis/findings/early_clipping.h"
#include "harness/diagnosis/findings/fp8/fp8_search.h"
#include "harness/diagnosis/findings/gradient_underflow.h"
#include "harness/diagnosis/findings/kept_overflows.h"
#include "harness/diagnosis/findings/opaque_updates.h"
#include "harness/diagnosis/findings/resting_weights.h"
#include "harness/diagnosis/findings/tally.h"
#include "harness/diagnosis/findings/tape/tape_writer.h"
#include "harness/diagnosis/findings/warm_up.h"
#include "harness/diagnosis/shadow/shadow.h"

namespace amp_regress {

/// Examines some of a run's steps for every kind of finding.
class FindingSearch {
 public:
  FindingSearch(const SiteTracker& sites, Readings& readings)
      : sites_(sites),
        readings_(readings),
        writer_(sites, readings),
        fp8_(sites, readings),
        shadow_(sites, readings) {}

  void note_start(const ObservedOp& op, const OpCall& call);
  void note(const ObservedOp& op, const OpCall& call, double loss_scale);
  /// Once the op's ranges are known, which on a GPU may be at the end of the step.
  void note_values(const ObservedOp& op, const ScalerTracker& scaler) {
    clipping_.note(op, sites_, scaler, tally_);
    kept_overflows_.note(op, sites_, tally_);
  }

  void note_rates(const std::vector<LearningRate>& rates) { warm_up_.note(rates); }

  /// Call after `judge_readings`, and before the readings are cleared.
  void end_step();

  /// `count` steps have gone before it.
  void begin_step(int count);

  /// Worst first, once for each module, and with the step so far. Call it after `judge_readings`.
  std::vector<Finding> findings();

  /// Call it after `judge_readings`.
  [[nodiscard]] Measured measured() const;

  /// Call each time that the readings have been read.
  void judge_readings() {
    underflow_.judge(tally_);
    fp8_.judge();
    shadow_.settle();
  }
  [[nodiscard]] Shadow& shadow() { return shadow_; }
  [[nodiscard]] const GradientUnderflow& underflow() const { return underflow_; }
  [[nodiscard]] const EarlyClipping& clipping() const { return clipping_; }

 private:
  void examine(Tally& tally);

  const SiteTracker& sites_;
  Readings& readings_;
  TapeWriter writer_;
  Fp8Search fp8_;
  Shadow shadow_;
  GradientUnderflow underflow_;
  EarlyClipping clipping_;
  KeptOverflows kept_overflows_;
  OpaqueUpdates opaque_updates_;
  RestingWeights resting_weights_;
  WarmUp warm_up_;
  Tally tally_;
  bool writes_ = true;
  bool is_whole_step_ = true;
  bool looks_for_underflow_ = true;
  /// The ops that have given 16 bits, each with the phase that it ran in.
  std::set<std::pair<const void*, Phase>> known_ops_;
};

}  // namespace amp_regress
