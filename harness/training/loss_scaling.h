#pragma once

#include <optional>
#include <string>

#include "harness/trace/cell_name.h"
#include "harness/training/grad_scaler.h"

namespace amp_regress {

struct ScalingOptions {
  double static_scale = 1024;
  bool divide_static_scale_out = true;  ///< Some loops leave that to Adam's normalisation.
  GradScalerOptions dynamic;
};

/// A cell's `scaler` setting: what becomes of the loss before backward, and of the gradients after.
class LossScaling {
 public:
  LossScaling(Scaler kind, const ScalingOptions& options, at::Device device);

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const;

  /// The scale that the training script would log. Under `double`, a second one lies on top.
  [[nodiscard]] double current_scale() const;

  /// Returns whether the step may be taken. With any scale, a second call before `update` throws.
  bool unscale(at::TensorList gradients);

  void update();

  [[nodiscard]] State state() const;
  [[nodiscard]] std::string describe() const;

 private:
  Scaler kind_;
  ScalingOptions options_;
  std::optional<GradScaler> scaler_;
  std::optional<GradScaler> second_scaler_;  ///< Scales, but never sees the gradients.
  bool static_scale_is_out_ = false;
};

}  // namespace amp_regress
