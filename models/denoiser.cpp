#include "models/denoiser.h"

#include <ATen/ATen.h>

namespace amp_regress::models {
namespace {

using std::make_shared;

constexpr std::int64_t colours = 3;
constexpr std::int64_t norm_groups = 4;

LayerPointer conv3x3(std::int64_t inputs, std::int64_t outputs, Random& random) {
  return make_shared<Conv2d>(Conv2dOptions{.inputs = inputs, .outputs = outputs, .kernel = 3},
                             random);
}

std::shared_ptr<Sequential> norm_silu(std::int64_t width) {
  return make_shared<Sequential>(std::vector<LayerPointer>{
      make_shared<GroupNorm>(norm_groups, width), make_shared<Activation>(at::silu)});
}

}  // namespace

class Denoiser::ResidualBlock : public torch::nn::Module {
 public:
  ResidualBlock(const DenoiserOptions& options, Random& random)
      : first_(register_module("first", norm_silu(options.width))),
        affine_(
            register_module("affine", make_shared<Linear>(options.width, options.width, random))),
        second_(register_module("second", norm_silu(options.width))) {
    first_->append(conv3x3(options.width, options.width, random));
    second_->append(make_shared<Dropout>(options.dropout, random));
    second_->append(conv3x3(options.width, options.width, random));
  }

  at::Tensor forward(const at::Tensor& features, const at::Tensor& embedding) {
    const ModuleCall call(*this);
    const at::Tensor input = call.input(features);
    const at::Tensor shift = affine_->forward(embedding).unsqueeze(2).unsqueeze(3);
    return input + second_->forward(first_->forward(input) + shift.to(input.scalar_type()));
  }

 private:
  std::shared_ptr<Sequential> first_;
  LayerPointer affine_;
  std::shared_ptr<Sequential> second_;
};

Denoiser::Denoiser(const DenoiserOptions& options, Random& random) : options_(options) {
  embedding_ = register_module("embedding", make_shared<Sequential>(std::vector<LayerPointer>{
                                                make_shared<Linear>(1, options.width, random),
                                                make_shared<Activation>(at::silu)}));
  stem_ = register_module("stem", conv3x3(colours, options.width, random));
  for (int i = 0; i < options.blocks; ++i) {
    blocks_.push_back(
        register_module("block" + std::to_string(i), make_shared<ResidualBlock>(options, random)));
  }
  const auto head = norm_silu(options.width);
  head->append(conv3x3(options.width, colours, random));
  head_ = register_module("head", head);
}

at::Tensor Denoiser::forward(const at::Tensor& noisy, const at::Tensor& sigma,
                             at::ScalarType inner_type) {
  const double data = options_.sigma_data;
  const at::Tensor variance = sigma * sigma + data * data;
  const at::Tensor deviation = variance.sqrt();
  const at::Tensor embedding = embedding_->forward((sigma.log() / 4).flatten(1));

  at::Tensor value = stem_->forward((noisy / deviation).to(inner_type));
  for (const auto& block : blocks_) value = block->forward(value, embedding);
  const at::Tensor correction = head_->forward(value).to(at::kFloat);
  return data * data / variance * noisy + sigma * data / deviation * correction;
}

}  // namespace amp_regress::models
