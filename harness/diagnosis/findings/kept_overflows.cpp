#include "harness/diagnosis/findings/kept_overflows.h"

#include <utility>

namespace amp_regress {
namespace {

constexpr Rule kept_overflow_rule{FindingKind::lost_gradients, Cause::gradients_not_cleared,
                                  Persistence::once};

}  // namespace

void KeptOverflows::note(const ObservedOp& op, const SiteTracker& sites, Tally& tally) {
  if (ScalerTracker::checks_gradients(op)) return note_check(op, sites, tally);
  if (refused_.empty() || op.is_view()) return;
  for (const Operand& output : op.outputs()) {
    bool* const was_added_to = refused_.find(output.tensor);
    if (was_added_to == nullptr) continue;
    if (sites.is_storing_gradient() && op.base_name() == "add") {
      *was_added_to = true;
    } else if (sites.phase() == Phase::backward || output.range().nonfinite() == 0) {
      refused_.erase(output.tensor);
    }
  }
}

void KeptOverflows::note_check(const ObservedOp& op, const SiteTracker& sites, Tally& tally) {
  bool has_kept = false;
  refused_.sweep();
  for (const Operand& gradient : op.inputs()) {
    if (gradient.name != "self" || gradient.range().nonfinite() == 0) continue;
    has_kept |= std::exchange(refused_[gradient.tensor], false);
  }
  if (!has_kept) return;
  tally.note_damage(kept_overflow_rule,
                    {.site = sites.site_without_owner(op),
                     .size = 1,
                     .text = "the gradients of a skipped step were not cleared: these are added to "
                             "their overflow, so the scaler skips every step",
                     .effect = {.on = EffectOn::state,
                                .error = 1,
                                .is_estimate = true,
                                .subject = "the updates",
                                .cure = "with the gradients cleared"}});
}

}  // namespace amp_regress
