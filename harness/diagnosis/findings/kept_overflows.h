#pragma once

#include <unordered_map>

#include "harness/diagnosis/findings/tally.h"
#include "harness/diagnosis/observed/scaler_tracker.h"

namespace amp_regress {

/// Finds gradients that a scaler has refused, and to which the next backward pass adds. They never
/// become finite again, so it skips every step.
class KeptOverflows {
 public:
  void note(const ObservedOp& op, const SiteTracker& sites, Tally& tally);

 private:
  std::unordered_map<const void*, Site> refused_;  ///< By their memory: the scaler's check.
};

}  // namespace amp_regress
