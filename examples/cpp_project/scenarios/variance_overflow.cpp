// A home-made normalisation squares its input in fp16. Readings near 1,000 fit, their squares do
// not, and every output becomes 0 or NaN.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>
#include <torch/nn/modules/linear.h>

namespace {

using namespace amp_regress;
using namespace amp_regress::scenario_terms;

const Guard fp32_variance{
    .name = "fp32_variance", .change = "compute the variance in fp32", .pytorch = "x = x.float()"};

struct Standardise : torch::nn::Module {
  explicit Standardise(bool guarded) : in_fp32(guarded) {}

  at::Tensor forward(const at::Tensor& input) const {
    const at::Tensor x = in_fp32 ? input.to(at::kFloat) : input;
    const at::Tensor mean = x.mean(1, true);
    return (x - mean) / ((x * x).mean(1, true) - mean * mean).sqrt();
  }

  bool in_fp32;
};

struct SensorModel : torch::nn::Module {
  explicit SensorModel(bool guarded)
      : norm(register_module("norm", std::make_shared<Standardise>(guarded))) {}

  // `call` is `module->forward`, but lets explain name the module and try it in fp32.
  at::Tensor forward(const at::Tensor& x) { return call(head, call(norm, call(embed, x))); }

  torch::nn::Linear embed = register_module("embed", torch::nn::Linear(8, 32));
  std::shared_ptr<Standardise> norm;
  torch::nn::Linear head = register_module("head", torch::nn::Linear(32, 1));
};

Task regression(const Setup& setup) {
  const auto model = std::make_shared<SensorModel>(setup.uses(fp32_variance));
  const auto loss = [model](const MicroBatch& batch) {
    const at::Tensor readings = batch.random.normal({64, 8}, 0, 1000).to(batch.device);
    const Autocast amp = batch.autocast();
    return at::mse_loss(model->forward(readings), readings.slice(1, 0, 1) / 1000);
  };
  return {.model = model, .loss = loss, .optimizer = {.algorithm = Algorithm::adam}};
}

const RegisteredScenario scenario{{
    .name = "variance_overflow",
    .source = "our own bug tracker",
    .precisions = {fp32, fp16},
    .guards = {none, fp32_variance},
    .steps = 20,
    .task = regression,
    .expect =
        [](const Cell& cell) {
          return cell.precision == fp16 && cell.guard == none ? nonfinite_loss : healthy;
        },
}};

}  // namespace
