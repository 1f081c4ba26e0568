#include "harness/training/loss_scaling.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

namespace amp_regress {

LossScaling::LossScaling(Scaler kind, const ScalingOptions& options, at::Device device)
    : kind_(kind), options_(options) {
  if (is_dynamic(kind)) scaler_.emplace(device, options.dynamic);
  if (kind == Scaler::twice) second_scaler_.emplace(device, options.dynamic);
}

at::Tensor LossScaling::scale(const at::Tensor& loss) const {
  if (kind_ == Scaler::fixed) return loss * options_.static_scale;
  const at::Tensor scaled = scaler_ ? scaler_->scale(loss) : loss;
  return second_scaler_ ? second_scaler_->scale(scaled) : scaled;
}

double LossScaling::current_scale() const {
  if (scaler_) return scaler_->current_scale();
  return kind_ == Scaler::fixed ? options_.static_scale : 1;
}

bool LossScaling::unscale(at::TensorList gradients) {
  if (scaler_) {
    scaler_->unscale_gradients(gradients);
    return !scaler_->found_overflow();
  }
  if (kind_ == Scaler::fixed && options_.divide_static_scale_out) {
    TORCH_CHECK(!static_scale_is_out_,
                "the static scaler has already unscaled these gradients since its last update");
    static_scale_is_out_ = true;
    for (const at::Tensor& gradient : gradients) gradient.div_(options_.static_scale);
  }
  return true;
}

void LossScaling::update() {
  static_scale_is_out_ = false;
  if (scaler_) scaler_->update();
  if (second_scaler_) second_scaler_->update();
}

State LossScaling::state() const {
  State state;
  if (scaler_) add_state(state, "scaler", scaler_->state());
  if (second_scaler_) add_state(state, "second_scaler", second_scaler_->state());
  return state;
}

std::string LossScaling::describe() const {
  if (kind_ == Scaler::off) return "off";
  if (kind_ == Scaler::fixed) {
    return fmt::format("{}, {}divided out", options_.static_scale,
                       options_.divide_static_scale_out ? "" : "never ");
  }
  const GradScalerOptions& dynamic = options_.dynamic;
  return fmt::format(
      "{}GradScaler(init_scale={}, growth_factor={}, backoff_factor={}, growth_interval={})",
      second_scaler_ ? "2 x " : "", dynamic.init_scale, dynamic.growth_factor,
      dynamic.backoff_factor, dynamic.growth_interval);
}

}  // namespace amp_regress
