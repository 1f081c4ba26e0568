#pragma once

#include <torch/nn/module.h>

#include <string>
#include <utility>
#include <vector>

#include "harness/trace/trace.h"

namespace amp_regress {

/// Parameters in their model's order, named as in named_parameters().
using NamedParameters = std::vector<std::pair<std::string, at::Tensor>>;

/// Summarises a model's gradients for its trace.
class GradientRecorder {
 public:
  explicit GradientRecorder(const NamedParameters& parameters);
  explicit GradientRecorder(const torch::nn::Module& model);

  /// The top-level modules that have parameters.
  [[nodiscard]] const std::vector<std::string>& modules() const { return modules_; }

  /// Fills in the norms, the maximum and the digest, dividing out `step.loss_scale`.
  void record(StepRecord& step) const;

 private:
  std::vector<std::string> modules_;
  std::vector<std::pair<at::Tensor, std::size_t>> parameters_;  ///< Each with its module's number.
};

/// The double with the fewest digits that still rounds to `value`, to keep traces readable.
double shortest_decimal(float value);

}  // namespace amp_regress
