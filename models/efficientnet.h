#pragma once

#include "models/layers.h"

namespace amp_regress::models {

/// EfficientNet-B0 (Tan and Le, 2019), with torchvision's parameter names and initialisation.
class EfficientNetB0 : public Layer {
 public:
  EfficientNetB0(std::int64_t classes, Random& random);

  at::Tensor compute(const at::Tensor& images) override;
  /// Logits from the output of `features`.
  at::Tensor classify(const at::Tensor& feature_maps);

  std::shared_ptr<Sequential> features;
  std::shared_ptr<Sequential> classifier;
};

}  // namespace amp_regress::models
