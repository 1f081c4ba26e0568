#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <set>

#include "harness/training/state.h"

namespace torch::optim {
class Optimizer;
}

namespace amp_regress {

/// Named and meant as in torch.amp.GradScaler.
struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
};

/// PyTorch's dynamic loss scaler, which LibTorch lacks. Each step: backward from `scale(loss)`,
/// `step` for each optimiser, then `update`.
class GradScaler {
 public:
  explicit GradScaler(at::Device device, const GradScalerOptions& options = {});
  // A copy would share the scale's tensor.
  GradScaler(const GradScaler&) = delete;
  GradScaler& operator=(const GradScaler&) = delete;
  GradScaler(GradScaler&&) = default;
  GradScaler& operator=(GradScaler&&) = default;

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const { return loss.mul(scale_); }

  /// Divides the scale out in place, and looks for non-finite values. Throws where PyTorch does:
  /// on a second call in one step, and on fp16 gradients.
  void unscale(torch::optim::Optimizer& optimizer);

  /// Unscales unless that is done, and steps unless this optimiser's gradients overflowed. Returns
  /// whether it stepped.
  bool step(torch::optim::Optimizer& optimizer);

  /// For an optimiser of another kind: unscale all gradients at once, and step unless
  /// `found_overflow`. Throws if it is given the parameters themselves.
  void unscale_gradients(at::TensorList gradients);
  [[nodiscard]] bool found_overflow() const;

  /// Backs off after an overflow, and grows after `growth_interval` steps without one.
  void update();

  [[nodiscard]] double current_scale() const { return scale_.item<double>(); }

  /// Named as in GradScaler.state_dict().
  [[nodiscard]] State state() const;

 private:
  void unscale_into(at::Tensor& found, at::TensorList gradients) const;

  at::Tensor scale_;
  at::Tensor growth_factor_;
  at::Tensor backoff_factor_;
  at::Tensor growth_interval_;
  at::Tensor growth_tracker_;
  at::Tensor found_overflow_;
  bool unscaled_ = false;
  std::map<const torch::optim::Optimizer*, bool> overflowed_;  ///< Those unscaled in this step.
  std::set<const torch::optim::Optimizer*> stepped_;
};

}  // namespace amp_regress
