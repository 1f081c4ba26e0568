#pragma once

#include <map>
#include <optional>
#include <string_view>

#include "harness/compare/judge/paired_step.h"

namespace amp_regress {

/// Judges what a loop does between its backward pass and the next step. No twins reach there, so
/// each stage is held to the distance that it was given.
class Updates {
 public:
  explicit Updates(bool has_ranks) : has_ranks_(has_ranks) {}

  /// What has changed the weights or buffers since the latest update.
  [[nodiscard]] std::optional<RunDifference> judge_state(const PairedStep& step) const;

  /// B's gradients times `factor` were A's, as backward left them.
  std::optional<RunDifference> judge(const PairedStep& step, double factor, bool has_drifted);

  /// Call it for every step, after any `judge`.
  void remember(const PairedStep& step);

 private:
  struct Parameter {
    double noise = 0;          ///< The largest distance of its gradient so far.
    double applied_noise = 0;  ///< Likewise of its applied gradient, as a share.
    std::optional<double> next_distance;
  };

  std::optional<RunDifference> judge_applied(const PairedStep& step, double factor,
                                             bool has_drifted);
  std::optional<RunDifference> judge_steps(const PairedStep& step);
  void remember_outputs(const PairedStep& step);

  bool has_ranks_;
  std::map<std::string_view, Parameter> parameters_;
  double forward_noise_ = 0;  ///< The largest in any output so far.
};

/// The first parameter whose optimiser has other settings.
std::optional<RunDifference> judge_settings(const PairedStep& step);

/// Whether the update has divided out the factor between the runs' gradients, and not clipped it.
bool is_divided_out(const PairedStep& step, double factor);

}  // namespace amp_regress
