#include "models/batch_norm_mlp.h"

#include <ATen/ATen.h>

namespace amp_regress::models {
namespace {

class BatchNorm1d : public Layer {
 public:
  BatchNorm1d(std::int64_t channels, double momentum)
      : weight_(register_parameter("weight", at::ones({channels}))),
        bias_(register_parameter("bias", at::zeros({channels}))),
        running_mean_(register_buffer("running_mean", at::zeros({channels}))),
        running_var_(register_buffer("running_var", at::ones({channels}))),
        momentum_(momentum) {}

  at::Tensor compute(const at::Tensor& input) override {
    return at::batch_norm(input, weight_, bias_, running_mean_, running_var_, is_training(),
                          momentum_, /*eps=*/1e-5, /*cudnn_enabled=*/true);
  }

 private:
  at::Tensor weight_;
  at::Tensor bias_;
  at::Tensor running_mean_;
  at::Tensor running_var_;
  double momentum_;
};

}  // namespace

BatchNormMlp::BatchNormMlp(std::int64_t inputs, std::int64_t hidden, std::int64_t outputs,
                           double momentum, Random& random)
    : fc1(register_module("fc1", std::make_shared<Linear>(inputs, hidden, random))),
      norm_(register_module("norm", std::make_shared<BatchNorm1d>(hidden, momentum))),
      fc2_(register_module("fc2", std::make_shared<Linear>(hidden, outputs, random))) {}

at::Tensor BatchNormMlp::compute(const at::Tensor& input) {
  return fc2_->forward(at::relu(norm_->forward(fc1->forward(input))));
}

}  // namespace amp_regress::models
