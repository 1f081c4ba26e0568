#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <optional>

#include "harness/device/autocast.h"
#include "harness/training/loss_scaling.h"
#include "harness/training/optimizer.h"
#include "harness/training/random.h"

namespace amp_regress {

/// What one forward pass may depend on. A checkpoint holds all of it, so a loss that keeps no
/// state of its own resumes exactly.
struct MicroBatch {
  std::int64_t position = 0;  ///< How many micro-batches came before this one.
  Random& random;
  at::Device device;
  at::ScalarType dtype = at::kFloat;  ///< The cell's precision.

  /// `with torch.autocast("cuda", dtype)`, or nothing in fp32.
  [[nodiscard]] Autocast autocast() const {
    return {device.type(), dtype == at::kFloat ? std::nullopt : std::optional(dtype)};
  }
};

/// What to train, and how.
struct Task {
  std::shared_ptr<torch::nn::Module> model;  ///< On the CPU; the loop moves it.
  /// Makes or picks a micro-batch, and returns its scalar loss.
  std::function<at::Tensor(const MicroBatch&)> loss;
  OptimizerOptions optimizer;
  int micro_batches = 1;  ///< Accumulated in each step.
  /// A factor on the learning rate, from the number of steps taken; a skipped step does not count.
  std::function<double(std::int64_t)> schedule;
  std::optional<double> ema_decay;
  ScalingOptions scaling;
  /// May change the scaled gradients, ahead of the scaler's check.
  std::function<void(at::TensorList)> after_backward;
};

}  // namespace amp_regress
