#pragma once

#include "harness/diagnosis/findings/tally.h"
#include "harness/diagnosis/observed/by_memory.h"
#include "harness/diagnosis/observed/scaler_tracker.h"

namespace amp_regress {

/// Finds gradients that a scaler has refused, and gets again with the next ones added. They never
/// become finite, so it skips every step.
class KeptOverflows {
 public:
  void note(const ObservedOp& op, const SiteTracker& sites, Tally& tally);

 private:
  void note_check(const ObservedOp& op, const SiteTracker& sites, Tally& tally);

  ByMemory<bool> refused_;  ///< Whether a backward pass has added to them since.
};

}  // namespace amp_regress
