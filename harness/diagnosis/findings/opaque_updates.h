#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "harness/diagnosis/findings/tally.h"
#include "harness/diagnosis/observed/site_tracker.h"

namespace amp_regress {

/// Measures the updates to 16-bit weights from their values before and after a step. That is all
/// there is to see of an optimiser whose kernel is not PyTorch's, such as bitsandbytes' or Apex's.
class OpaqueUpdates {
 public:
  /// For each op of a step that is examined.
  void note(const ObservedOp& op, const SiteTracker& sites);
  /// `rate_growth` is as `WarmUp::growth` gives it.
  void end_step(const SiteTracker& sites, double rate_growth, Tally& tally);

 private:
  struct Weights {
    at::Tensor parameter;
    at::Tensor before;        ///< A sample.
    at::Tensor has_gradient;  ///< An embedding's unused rows have none, and rightly stay.
    Site site;
  };

  /// By their memory. Those that one of PyTorch's ops writes are dropped: its arithmetic is known.
  std::unordered_multimap<const void*, Weights> weights_;
};

}  // namespace amp_regress
