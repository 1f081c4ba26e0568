#pragma once

#include "models/layers.h"

namespace amp_regress::models {

/// Linear layers "fc1" and "fc2" with a ReLU between.
class Mlp : public Layer {
 public:
  Mlp(std::int64_t inputs, std::int64_t hidden, std::int64_t outputs, Random& random);
  at::Tensor compute(const at::Tensor& input) override;

  std::shared_ptr<Linear> fc1;
  std::shared_ptr<Linear> fc2;
};

/// Class scores for each pixel: a 3x3 "encoder", a ReLU and a 1x1 "head".
class Segmenter : public Layer {
 public:
  Segmenter(std::int64_t width, std::int64_t classes, Random& random);
  at::Tensor compute(const at::Tensor& images) override;

 private:
  LayerPointer encoder_;
  LayerPointer head_;
};

/// One stage of a UNETR-style "decoder" (3x3 "conv", "norm", ReLU), and a 1x1 "head" that gives
/// one logit for each pixel.
class MaskDecoder : public Layer {
 public:
  MaskDecoder(std::int64_t width, Random& random);
  at::Tensor compute(const at::Tensor& features) override;

  std::shared_ptr<Conv2d> conv;

 private:
  LayerPointer norm_;
  LayerPointer head_;
};

}  // namespace amp_regress::models
