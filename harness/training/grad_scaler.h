#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "harness/training/state.h"

namespace amp_regress {

/// Named and meant as in torch.amp.GradScaler.
struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
};

/// PyTorch's dynamic loss scaler, which LibTorch lacks. Each step: backward from `scale(loss)`,
/// `unscale` once, step the optimiser unless `found_overflow`, then `update`.
class GradScaler {
 public:
  explicit GradScaler(at::Device device, const GradScalerOptions& options = {});

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const { return loss.mul(scale_); }

  /// Divides the scale out in place, and looks for non-finite values. Throws where PyTorch does:
  /// on a second call in one step, and on fp16 gradients.
  void unscale(at::TensorList gradients);

  [[nodiscard]] bool found_overflow() const;

  /// Backs off after an overflow, and grows after `growth_interval` steps without one.
  void update();

  [[nodiscard]] double current_scale() const { return scale_.item<double>(); }

  /// Named as in GradScaler.state_dict().
  [[nodiscard]] State state() const;

 private:
  at::Tensor scale_;
  at::Tensor growth_factor_;
  at::Tensor backoff_factor_;
  at::Tensor growth_interval_;
  at::Tensor growth_tracker_;
  at::Tensor found_overflow_;
  bool unscaled_ = false;
};

}  // namespace amp_regress
