#pragma once

#include "harness/diagnosis/observed/observed_op.h"
#include "harness/diagnosis/observed/site_tracker.h"

namespace amp_regress {

/// A smaller scale might equal the number of micro-batches or of ranks, or a gradient's norm.
inline constexpr double least_telling_scale = 512;

/// Follows a GradScaler by its two ops: the one that unscales and checks the gradients, and the one
/// that updates the scale.
class ScalerTracker {
 public:
  void set_loss_scale(double scale, bool is_dynamic);
  void note(const ObservedOp& op, const SiteTracker& sites);
  void end_step() { has_checked_ = found_overflow_ = false; }
  void note_scale_update() { has_updated_ = true; }

  static bool checks_gradients(const ObservedOp& op) {
    return op.base_name() == "_amp_foreach_non_finite_check_and_unscale";
  }
  static bool updates_scale(const ObservedOp& op) { return op.base_name() == "_amp_update_scale"; }

  [[nodiscard]] double scale() const { return scale_; }
  [[nodiscard]] bool is_dynamic() const { return is_dynamic_; }
  [[nodiscard]] bool found_overflow() const { return found_overflow_; }

  /// Whether it is done with the latest backward pass, so that it will not see what happens now.
  [[nodiscard]] bool has_updated() const { return has_updated_; }

  /// Whether an overflow in this step's gradients is one that the scaler can back off from.
  [[nodiscard]] bool excuses_overflow() const {
    return is_dynamic_ && scale_ > 1 && (!has_checked_ || found_overflow_);
  }

 private:
  void note_check(const ObservedOp& op);

  double scale_ = 1;
  bool was_told_scale_ = false;
  bool is_dynamic_ = false;
  bool has_checked_ = false;
  bool has_updated_ = false;
  bool found_overflow_ = false;
  const void* overflow_flag_ = nullptr;  ///< The memory of the latest check's found_inf.
};

}  // namespace amp_regress
