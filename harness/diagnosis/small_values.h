#pragma once

#include <optional>

#include "harness/diagnosis/observed_op.h"
#include "harness/diagnosis/site_tracker.h"

namespace amp_regress {

/// Finds what is too small to survive: fp16 gradients that become zero, and updates that leave a
/// low-precision weight as it was. It computes each such op again in fp32, so it samples steps.
class SmallValues {
 public:
  /// `step` counts from the start of watching.
  void begin_step(int step);

  void note(const ObservedOp& op, const SiteTracker& sites, double loss_scale);

  [[nodiscard]] std::optional<double> underflow_share() const;

  /// The first op that flushed a good part of a gradient's magnitude.
  [[nodiscard]] const std::optional<Fault>& flush() const { return flush_; }

  /// Of the updates that were mostly lost, the largest, in the first step that lost it.
  [[nodiscard]] const std::optional<Fault>& lost_update() const { return lost_update_; }

 private:
  void note_gradients(const ObservedOp& op, const SiteTracker& sites, double loss_scale);
  void note_update(const ObservedOp& op, const SiteTracker& sites);

  bool is_sampled_ = true;
  double gradients_ = 0;
  double flushed_ = 0;
  std::optional<Fault> flush_;
  std::optional<Fault> lost_update_;
};

}  // namespace amp_regress
