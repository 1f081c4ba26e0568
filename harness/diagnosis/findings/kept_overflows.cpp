#include "harness/diagnosis/findings/kept_overflows.h"

#include "harness/diagnosis/observed/tensor_facts.h"

namespace amp_regress {
namespace {

constexpr Rule kept_overflow_rule{FindingKind::lost_gradients, Cause::gradients_not_cleared,
                                  Persistence::once};

}  // namespace

void KeptOverflows::note(const ObservedOp& op, const SiteTracker& sites, Tally& tally) {
  if (ScalerTracker::checks_gradients(op)) {
    const Site site = sites.site_without_owner(op);
    for (const Operand& gradient : op.inputs()) {
      if (gradient.name != "self" || gradient.range().nonfinite() == 0) continue;
      refused_.insert_or_assign(storage_key(gradient.tensor), site);
    }
    return;
  }
  if (refused_.empty() || op.is_view()) return;
  for (const Operand& output : op.outputs()) {
    const auto found = refused_.find(storage_key(output.tensor));
    if (found == refused_.end()) continue;
    const bool accumulates = sites.is_storing_gradient() && op.base_name() == "add";
    if (accumulates && op.inputs()[0].range().nonfinite() > 0) {
      tally.note_damage(kept_overflow_rule,
                        {.site = found->second,
                         .size = 1,
                         .text = "the scaler skips this step, but its gradients are not cleared: "
                                 "the next ones are added to the overflow, so it skips them too"});
    }
    if (accumulates || !output.is_written || output.range().nonfinite() == 0) refused_.erase(found);
  }
}

}  // namespace amp_regress
