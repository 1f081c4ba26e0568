#pragma once

#include <cstdint>
#include <memory>

#include "models/layers.h"

namespace amp_regress::models {

/// Linear layers "fc1" and "fc2", with a batch "norm" of the given momentum and a ReLU between.
class BatchNormMlp : public Layer {
 public:
  BatchNormMlp(std::int64_t inputs, std::int64_t hidden, std::int64_t outputs, double momentum,
               Random& random);
  at::Tensor compute(const at::Tensor& input) override;

  std::shared_ptr<Linear> fc1;

 private:
  LayerPointer norm_;
  LayerPointer fc2_;
};

}  // namespace amp_regress::models
