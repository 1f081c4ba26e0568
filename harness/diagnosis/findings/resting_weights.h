#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "harness/diagnosis/findings/tape/readings.h"
#include "harness/diagnosis/observed/site_tracker.h"

namespace amp_regress {

/// The 16-bit weights that have yet to get their first update, and so could not have lost one. A
/// warm-up's first rate is 0, and a layer that starts at 0, as LoRA's B does, passes no gradient
/// on.
class RestingWeights {
 public:
  void note(const ObservedOp& op, const SiteTracker& sites, Readings& readings);
  /// Call once the readings have been read.
  void end_step(bool rate_was_zero);

  /// False after five steps: weights that have rested so long are not being trained.
  [[nodiscard]] bool are_awaited() const { return first_resting() != nullptr; }
  [[nodiscard]] std::optional<std::string> gap() const;

 private:
  struct Weights {
    std::string module;
    bool rest = true;
  };

  [[nodiscard]] const Weights* first_resting() const;

  int steps_ = 0;  ///< Those in which a 16-bit weight got a gradient.
  bool has_gradients_ = false;
  std::vector<Weights> weights_;
  std::unordered_map<const void*, std::size_t> places_;
  /// A place in `weights_`, and whether a gradient of this step had any value but 0.
  std::vector<std::pair<std::size_t, std::span<const float>>> gradients_;
};

}  // namespace amp_regress
