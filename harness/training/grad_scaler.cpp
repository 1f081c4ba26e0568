#include "harness/training/grad_scaler.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <torch/optim/optimizer.h>

#include <cmath>
#include <map>
#include <vector>

namespace amp_regress {
namespace {

constexpr const char* already_unscaled =
    "GradScaler has already unscaled these gradients since its last update";

}  // namespace

GradScaler::GradScaler(at::Device device, const GradScalerOptions& options)
    : scale_(at::full({}, options.init_scale, at::device(device).dtype(at::kFloat))),
      growth_factor_(at::full({}, options.growth_factor, at::kDouble)),
      backoff_factor_(at::full({}, options.backoff_factor, at::kDouble)),
      growth_interval_(at::full({}, options.growth_interval, at::kLong)),
      growth_tracker_(at::zeros({}, at::device(device).dtype(at::kInt))),
      found_overflow_(at::zeros_like(scale_)) {
  TORCH_CHECK(options.growth_factor > 1 && options.backoff_factor < 1,
              "GradScaler needs a growth factor above 1 and a backoff factor below 1, but got ",
              options.growth_factor, " and ", options.backoff_factor);
  TORCH_CHECK(options.init_scale > 0 && std::isfinite(current_scale()) &&
                  options.backoff_factor > 0 && options.growth_interval > 0,
              "GradScaler needs a finite positive scale, and a positive backoff factor and growth "
              "interval, but got ",
              options.init_scale, ", ", options.backoff_factor, " and ", options.growth_interval);
}

void GradScaler::unscale_into(at::Tensor& found, at::TensorList gradients) const {
  std::map<at::ScalarType, std::vector<at::Tensor>> by_type;
  for (const at::Tensor& gradient : gradients) by_type[gradient.scalar_type()].push_back(gradient);
  TORCH_CHECK(!by_type.contains(at::kHalf),
              "GradScaler cannot unscale fp16 gradients; keep trainable parameters in fp32");
  const at::Tensor inverse = scale_.to(at::kDouble).reciprocal().to(at::kFloat);
  for (const auto& [type, group] : by_type) {
    at::_amp_foreach_non_finite_check_and_unscale_(group, found, inverse);
  }
}

void GradScaler::unscale_gradients(at::TensorList gradients) {
  for (const at::Tensor& gradient : gradients) {
    TORCH_CHECK(!(gradient.is_leaf() && gradient.requires_grad()),
                "unscale_gradients was given a parameter; pass its grad()");
  }
  TORCH_CHECK(!unscaled_ && overflowed_.empty(), already_unscaled);
  unscale_into(found_overflow_, gradients);
  unscaled_ = true;
}

void GradScaler::unscale(torch::optim::Optimizer& optimizer) {
  TORCH_CHECK(!unscaled_ && !overflowed_.contains(&optimizer), already_unscaled);
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined()) continue;
      gradients.push_back(gradient.is_sparse() ? gradient._values() : gradient);
    }
  }
  at::Tensor found = at::zeros_like(found_overflow_);
  unscale_into(found, gradients);
  overflowed_[&optimizer] = found.item<float>() != 0;
  found_overflow_.add_(found);
}

bool GradScaler::step(torch::optim::Optimizer& optimizer) {
  if (!overflowed_.contains(&optimizer)) unscale(optimizer);
  TORCH_CHECK(stepped_.insert(&optimizer).second,
              "GradScaler has already stepped this optimiser since its last update");
  if (overflowed_.at(&optimizer)) return false;
  optimizer.step();
  return true;
}

bool GradScaler::found_overflow() const { return found_overflow_.item<float>() != 0; }

void GradScaler::update() {
  at::_amp_update_scale_(scale_, growth_tracker_, found_overflow_, growth_factor_.item<double>(),
                         backoff_factor_.item<double>(), growth_interval_.item<std::int64_t>());
  found_overflow_.zero_();
  unscaled_ = false;
  overflowed_.clear();
  stepped_.clear();
}

State GradScaler::state() const {
  return {{"scale", scale_},
          {"growth_factor", growth_factor_},
          {"backoff_factor", backoff_factor_},
          {"growth_interval", growth_interval_},
          {"_growth_tracker", growth_tracker_}};
}

}  // namespace amp_regress
