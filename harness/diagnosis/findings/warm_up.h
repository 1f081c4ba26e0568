#pragma once

#include <vector>

namespace amp_regress {

/// Of one parameter group.
struct LearningRate {
  double now = 0;
  double full = 0;  ///< As its scheduler has noted it; `now` without one.
};

/// Follows the learning rates, so that an update can be judged at the rate that it will have.
class WarmUp {
 public:
  /// Ahead of each optimiser's update.
  void note(const std::vector<LearningRate>& rates);
  void end_step();

  /// The factor by which all of this step's rates have yet to rise; 1 outside a warm-up.
  [[nodiscard]] double growth() const;

  /// Whether all of this step's rates are 0.
  [[nodiscard]] bool rests() const;

 private:
  std::vector<LearningRate> rates_;
  std::vector<LearningRate> before_;
};

}  // namespace amp_regress
