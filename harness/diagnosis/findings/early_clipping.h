#pragma once

#include <optional>
#include <unordered_map>

#include "harness/diagnosis/findings/tally.h"
#include "harness/diagnosis/observed/scaler_tracker.h"

namespace amp_regress {

/// Finds gradients that were made smaller between the backward pass and the scaler's unscaling.
/// It goes by their values, since a factor that came through `.item()` has no op behind it.
class EarlyClipping {
 public:
  void note(const ObservedOp& op, const SiteTracker& sites, const ScalerTracker& scaler,
            Tally& tally);

  /// The first such change, also where it is too small to be a finding by itself.
  [[nodiscard]] const std::optional<Fault>& first_change() const { return first_change_; }

 private:
  struct Change {
    Site site;
    double factor = 1;  ///< On the tensor's largest value.
    bool is_clamp = false;
    bool follows_norm = false;
  };

  void note_change(const ObservedOp& op, const SiteTracker& sites);
  void judge(const ObservedOp& unscaling, const SiteTracker& sites, double scale, Tally& tally);

  std::unordered_map<const void*, Change> changes_;  ///< Since backward, by the memory they left.
  bool has_taken_norm_ = false;
  std::optional<Fault> first_change_;
};

}  // namespace amp_regress
