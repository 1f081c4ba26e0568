#include "models/layers.h"

#include <ATen/ATen.h>

#include <cmath>

namespace amp_regress::models {
namespace {

// PyTorch's default for the weights and biases of Linear and Conv2d.
at::Tensor initial_values(at::IntArrayRef sizes, std::int64_t fan_in, Random& random) {
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  return random.uniform(sizes, -bound, bound);
}

at::Tensor typed_like(const at::Tensor& parameter, const at::Tensor& input) {
  return parameter.defined() ? parameter.to(input.scalar_type()) : parameter;
}

}  // namespace

at::Tensor Layer::forward(const at::Tensor& input) {
  const ModuleCall call(*this);
  return compute(call.input(input));
}

Sequential::Sequential(const std::vector<LayerPointer>& layers) {
  for (const LayerPointer& layer : layers) append(layer);
}

void Sequential::append(const LayerPointer& layer) {
  register_module(std::to_string(layers_.size()), layer);
  layers_.push_back(layer);
}

at::Tensor Sequential::compute(const at::Tensor& input) {
  at::Tensor value = input;
  for (const LayerPointer& layer : layers_) value = layer->forward(value);
  return value;
}

Linear::Linear(std::int64_t inputs, std::int64_t outputs, Random& random)
    : weight(register_parameter("weight", initial_values({outputs, inputs}, inputs, random))),
      bias(register_parameter("bias", initial_values({outputs}, inputs, random))) {}

at::Tensor Linear::compute(const at::Tensor& input) { return at::linear(input, weight, bias); }

Conv2d::Conv2d(const Conv2dOptions& options, Random& random) : options_(options) {
  const std::int64_t inputs = options.inputs / options.groups;
  const std::int64_t fan_in = inputs * options.kernel * options.kernel;
  weight = register_parameter(
      "weight",
      initial_values({options.outputs, inputs, options.kernel, options.kernel}, fan_in, random));
  if (options.bias) {
    bias = register_parameter("bias", initial_values({options.outputs}, fan_in, random));
  }
}

at::Tensor Conv2d::compute(const at::Tensor& input) {
  const std::int64_t padding = options_.kernel / 2;
  return at::conv2d(input, typed_like(weight, input), typed_like(bias, input), options_.stride,
                    padding, /*dilation=*/1, options_.groups);
}

BatchNorm2d::BatchNorm2d(std::int64_t channels)
    : weight(register_parameter("weight", at::ones({channels}))),
      bias(register_parameter("bias", at::zeros({channels}))),
      running_mean_(register_buffer("running_mean", at::zeros({channels}))),
      running_var_(register_buffer("running_var", at::ones({channels}))),
      batches_(register_buffer("num_batches_tracked", at::zeros({}, at::kLong))) {}

at::Tensor BatchNorm2d::compute(const at::Tensor& input) {
  if (is_training()) batches_.add_(1);
  return at::batch_norm(input, weight, bias, running_mean_, running_var_, is_training(),
                        /*momentum=*/0.1, /*eps=*/1e-5, /*cudnn_enabled=*/true);
}

GroupNorm::GroupNorm(std::int64_t groups, std::int64_t channels)
    : groups_(groups),
      weight_(register_parameter("weight", at::ones({channels}))),
      bias_(register_parameter("bias", at::zeros({channels}))) {}

at::Tensor GroupNorm::compute(const at::Tensor& input) {
  return at::group_norm(input, groups_, typed_like(weight_, input), typed_like(bias_, input));
}

at::Tensor Dropout::compute(const at::Tensor& input) {
  if (!is_training() || probability_ == 0) return input;
  std::vector<std::int64_t> sizes = input.sizes().vec();
  if (what_ == Of::samples) std::fill(sizes.begin() + 1, sizes.end(), 1);
  const double kept = 1 - probability_;
  return input * random_.bernoulli(sizes, kept).to(input.device(), input.scalar_type()) *
         (1 / kept);
}

}  // namespace amp_regress::models
