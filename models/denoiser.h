#pragma once

#include "models/layers.h"

namespace amp_regress::models {

struct DenoiserOptions {
  std::int64_t width = 16;
  int blocks = 2;
  double dropout = 0.1;
  double sigma_data = 0.5;
};

/// A small residual network inside EDM's preconditioning (Karras et al., 2022, table 1).
class Denoiser : public torch::nn::Module {
 public:
  Denoiser(const DenoiserOptions& options, Random& random);

  /// Estimates the clean images. `sigma` is [batch, 1, 1, 1]. As in EDM, the inner network's
  /// input is cast to `inner_type`, and the preconditioning and the noise embedding stay in fp32.
  at::Tensor forward(const at::Tensor& noisy, const at::Tensor& sigma, at::ScalarType inner_type);

 private:
  class ResidualBlock;

  DenoiserOptions options_;
  LayerPointer embedding_;
  LayerPointer stem_;
  std::vector<std::shared_ptr<ResidualBlock>> blocks_;
  LayerPointer head_;
};

}  // namespace amp_regress::models
