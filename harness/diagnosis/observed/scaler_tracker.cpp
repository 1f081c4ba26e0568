#include "harness/diagnosis/observed/scaler_tracker.h"

#include "harness/diagnosis/observed/tensor_facts.h"

namespace amp_regress {

void ScalerTracker::set_loss_scale(double scale, bool is_dynamic) {
  scale_ = scale;
  was_told_scale_ = true;
  is_dynamic_ = is_dynamic;
}

void ScalerTracker::note(const ObservedOp& op, const SiteTracker& sites) {
  if (checks_gradients(op)) return note_check(op);
  // With sharded gradients the overflow may lie in another rank's shard, and the ranks share flags.
  for (const Operand& output : op.outputs()) {
    if (has_checked_ && output.is_written && storage_key(output.tensor) == overflow_flag_) {
      found_overflow_ = found_overflow_ || output.range().highest > 0;
    }
  }
  if (sites.phase() == Phase::backward) has_updated_ = false;
}

void ScalerTracker::note_check(const ObservedOp& op) {
  // For a fused optimiser, which unscales by itself, the scaler checks with an inverse of 1.
  const Operand* const inverse = op.input("inv_scale");
  if (!was_told_scale_ && inverse != nullptr && inverse->range().highest > 0) {
    scale_ = 1 / inverse->range().highest;
  }
  is_dynamic_ = has_checked_ = true;
  if (const Operand* const flag = op.input("found_inf")) overflow_flag_ = storage_key(flag->tensor);
  for (const Operand& gradient : op.inputs()) {
    if (gradient.name != "self") continue;
    found_overflow_ = found_overflow_ || gradient.range().nonfinite() > 0;
  }
}

}  // namespace amp_regress
