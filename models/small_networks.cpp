#include "models/small_networks.h"

#include <ATen/ATen.h>

namespace amp_regress::models {
namespace {

LayerPointer pointwise(std::int64_t inputs, std::int64_t outputs, Random& random) {
  return std::make_shared<Conv2d>(Conv2dOptions{.inputs = inputs, .outputs = outputs}, random);
}

}  // namespace

Mlp::Mlp(std::int64_t inputs, std::int64_t hidden, std::int64_t outputs, Random& random)
    : fc1(register_module("fc1", std::make_shared<Linear>(inputs, hidden, random))),
      fc2(register_module("fc2", std::make_shared<Linear>(hidden, outputs, random))) {}

at::Tensor Mlp::compute(const at::Tensor& input) {
  return fc2->forward(at::relu(fc1->forward(input)));
}

Segmenter::Segmenter(std::int64_t width, std::int64_t classes, Random& random)
    : encoder_(register_module(
          "encoder", std::make_shared<Conv2d>(
                         Conv2dOptions{.inputs = 3, .outputs = width, .kernel = 3}, random))),
      head_(register_module("head", pointwise(width, classes, random))) {}

at::Tensor Segmenter::compute(const at::Tensor& images) {
  return head_->forward(at::relu(encoder_->forward(images)));
}

MaskDecoder::MaskDecoder(std::int64_t width, Random& random) {
  const auto decoder = register_module("decoder", std::make_shared<torch::nn::Module>());
  conv = decoder->register_module(
      "conv", std::make_shared<Conv2d>(
                  Conv2dOptions{.inputs = width, .outputs = width, .kernel = 3}, random));
  norm_ = decoder->register_module("norm", std::make_shared<BatchNorm2d>(width));
  head_ = register_module("head", pointwise(width, 1, random));
}

at::Tensor MaskDecoder::compute(const at::Tensor& features) {
  return head_->forward(at::relu(norm_->forward(conv->forward(features))));
}

}  // namespace amp_regress::models
