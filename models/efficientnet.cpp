#include "models/efficientnet.h"

#include <ATen/ATen.h>

#include <array>
#include <cmath>

namespace amp_regress::models {
namespace {

using std::make_shared;

struct Stage {
  std::int64_t expansion;
  std::int64_t kernel;
  std::int64_t stride;
  std::int64_t outputs;
  int blocks;
};

// Table 1 of the paper.
constexpr std::array<Stage, 7> stages{{{1, 3, 1, 16, 1},
                                       {6, 3, 2, 24, 2},
                                       {6, 5, 2, 40, 2},
                                       {6, 3, 2, 80, 3},
                                       {6, 5, 1, 112, 3},
                                       {6, 5, 2, 192, 4},
                                       {6, 3, 1, 320, 1}}};
constexpr int block_count = 16;
constexpr std::int64_t stem_width = 32;
constexpr std::int64_t head_width = 1280;
constexpr double stochastic_depth = 0.2;
constexpr double dropout = 0.2;

// He initialisation by fan-out.
std::shared_ptr<Conv2d> convolution(const Conv2dOptions& options, Random& random) {
  auto layer = make_shared<Conv2d>(options, random);
  const auto fan_out = static_cast<double>(options.outputs * options.kernel * options.kernel);
  layer->weight.set_data(random.normal(layer->weight.sizes(), 0, std::sqrt(2 / fan_out)));
  if (options.bias) layer->bias.detach().zero_();
  return layer;
}

std::shared_ptr<Sequential> conv_norm(Conv2dOptions options, Random& random) {
  options.bias = false;
  return make_shared<Sequential>(std::vector<LayerPointer>{
      convolution(options, random), make_shared<BatchNorm2d>(options.outputs)});
}

LayerPointer conv_norm_silu(const Conv2dOptions& options, Random& random) {
  auto layers = conv_norm(options, random);
  layers->append(make_shared<Activation>(at::silu));
  return layers;
}

class SqueezeExcitation : public Layer {
 public:
  SqueezeExcitation(std::int64_t channels, std::int64_t squeezed, Random& random)
      : fc1_(
            register_module("fc1", convolution({.inputs = channels, .outputs = squeezed}, random))),
        fc2_(register_module("fc2",
                             convolution({.inputs = squeezed, .outputs = channels}, random))) {}

  at::Tensor compute(const at::Tensor& input) override {
    const at::Tensor means = at::adaptive_avg_pool2d(input, {1, 1});
    return at::sigmoid(fc2_->forward(at::silu(fc1_->forward(means)))) * input;
  }

 private:
  LayerPointer fc1_;
  LayerPointer fc2_;
};

// The inverted residual block: expand, filter each channel, reweigh the channels, project.
class MBConv : public Layer {
 public:
  MBConv(std::int64_t inputs, const Stage& stage, double drop_probability, Random& random)
      : block_(register_module("block", make_shared<Sequential>())),
        drop_(register_module("stochastic_depth", make_shared<Dropout>(drop_probability, random,
                                                                       Dropout::Of::samples))),
        is_residual_(stage.stride == 1 && inputs == stage.outputs) {
    const std::int64_t width = inputs * stage.expansion;
    if (width != inputs)
      block_->append(conv_norm_silu({.inputs = inputs, .outputs = width}, random));
    block_->append(conv_norm_silu({.inputs = width,
                                   .outputs = width,
                                   .kernel = stage.kernel,
                                   .stride = stage.stride,
                                   .groups = width},
                                  random));
    block_->append(make_shared<SqueezeExcitation>(width, inputs / 4, random));
    block_->append(conv_norm({.inputs = width, .outputs = stage.outputs}, random));
  }

  at::Tensor compute(const at::Tensor& input) override {
    const at::Tensor output = block_->forward(input);
    return is_residual_ ? drop_->forward(output) + input : output;
  }

 private:
  std::shared_ptr<Sequential> block_;
  LayerPointer drop_;
  bool is_residual_;
};

}  // namespace

EfficientNetB0::EfficientNetB0(std::int64_t classes, Random& random)
    : features(register_module("features", make_shared<Sequential>())),
      classifier(register_module("classifier", make_shared<Sequential>())) {
  features->append(
      conv_norm_silu({.inputs = 3, .outputs = stem_width, .kernel = 3, .stride = 2}, random));
  std::int64_t width = stem_width;
  int depth = 0;
  for (Stage stage : stages) {
    const auto blocks = make_shared<Sequential>();
    for (int i = 0; i < stage.blocks; ++i, ++depth) {
      blocks->append(
          make_shared<MBConv>(width, stage, stochastic_depth * depth / block_count, random));
      width = stage.outputs;
      stage.stride = 1;
    }
    features->append(blocks);
  }
  features->append(conv_norm_silu({.inputs = width, .outputs = head_width}, random));

  const auto head = make_shared<Linear>(head_width, classes, random);
  const double bound = 1 / std::sqrt(static_cast<double>(classes));
  head->weight.set_data(random.uniform(head->weight.sizes(), -bound, bound));
  head->bias.detach().zero_();
  classifier->append(make_shared<Dropout>(dropout, random));
  classifier->append(head);
}

at::Tensor EfficientNetB0::compute(const at::Tensor& images) {
  return classify(features->forward(images));
}

at::Tensor EfficientNetB0::classify(const at::Tensor& feature_maps) {
  return classifier->forward(at::adaptive_avg_pool2d(feature_maps, {1, 1}).flatten(1));
}

}  // namespace amp_regress::models
