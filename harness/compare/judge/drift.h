#pragma once

#include <set>
#include <string>
#include <tuple>

#include "harness/compare/judge/paired_step.h"

namespace amp_regress {

/// Judges the passes of a step for which rounding has given the runs other weights. Their twins no
/// longer agree then. What does not depend on the weights still has to, and the rest may only move
/// apart gradually.
class Drift {
 public:
  [[nodiscard]] std::optional<RunDifference> judge(const PairedStep& step) const;
  /// Call it for every step, after any `judge`.
  void remember(const PairedStep& step, bool has_drifted);

  /// Whether rounding may have changed a choice, which later batches may then be made from.
  [[nodiscard]] bool is_swayed() const { return is_swayed_; }
  /// The first input or draw that differs, and did not in the step before.
  [[nodiscard]] std::optional<RunDifference> judge_sources(const PairedStep& step) const;

 private:
  using Key = std::tuple<ProbeKind, std::string_view, std::string_view, int>;
  static Key key_of(const Probe& probe, std::string_view name);

  std::set<Key> steady_;
  bool is_swayed_ = false;
  /// The largest relative distances in the drifted steps so far.
  std::optional<double> in_outputs_;
  double in_gradients_ = 0;
  double in_weights_ = 0;
};

}  // namespace amp_regress
