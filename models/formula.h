#pragma once

#include <functional>
#include <utility>

#include "models/layers.h"

namespace amp_regress::models {

/// Arithmetic without parameters, as a module: it then has a name, and can be kept in fp32.
class Formula : public Layer {
 public:
  explicit Formula(std::function<at::Tensor(const at::Tensor&)> function)
      : function_(std::move(function)) {}
  at::Tensor compute(const at::Tensor& input) override { return function_(input); }

 private:
  std::function<at::Tensor(const at::Tensor&)> function_;
};

}  // namespace amp_regress::models
