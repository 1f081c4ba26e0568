// A mixture of experts picks by each expert's score plus a bias, and the checkpoint's fp32 biases
// lie in a narrow band near 7. The gate holds them in bf16, whose steps there are 1/32. About eight
// values are left, and most tokens go to other experts than they should.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>

#include "models/layers.h"
#include "scenarios/common/catalogue.h"

namespace amp_regress::bf16_router_bias_scenario {
namespace {

using namespace scenario_terms;

constexpr std::int64_t width = 16;
constexpr std::int64_t expert_count = 256;
constexpr std::int64_t experts_per_token = 8;

const Guard fp32_bias{
    .name = "fp32_bias",
    .change = "allocate the gate's selection bias in fp32",
    .pytorch = "self.bias = nn.Parameter(torch.empty(experts, dtype=torch.float32))"};

// Frozen. It scores in fp32, so that the bias is all that differs between precisions.
struct Gate : models::Layer {
  Gate(const at::Tensor& loaded_weight, const at::Tensor& loaded_bias)
      : weight(register_buffer("weight", loaded_weight)),
        bias(register_buffer("bias", loaded_bias)) {}

  // For each token and expert, 1 if it is chosen and else 0.
  at::Tensor compute(const at::Tensor& tokens) override {
    const Autocast off(tokens.device().type(), std::nullopt);
    const at::Tensor scores = at::mm(tokens, weight).sigmoid() + bias;
    return at::zeros_like(scores).scatter_(1, std::get<1>(scores.topk(experts_per_token)), 1);
  }

  at::Tensor weight;
  at::Tensor bias;
};

Task fine_tuning_the_experts(const Setup& setup) {
  const at::Tensor weight = setup.random.normal({width, expert_count}, 0, 0.08);
  const at::Tensor bias = setup.random.uniform({expert_count}, 6.817, 7.063);
  const at::Tensor held_out = setup.random.normal({128, width});
  const at::Tensor intended = Gate(weight, bias).compute(held_out);

  const auto model = std::make_shared<torch::nn::Module>();
  const at::ScalarType dtype = setup.uses(fp32_bias) ? at::kFloat : setup.dtype;
  const auto gate = model->register_module("gate", std::make_shared<Gate>(weight, bias.to(dtype)));
  const auto experts = model->register_module(
      "experts", std::make_shared<models::Linear>(expert_count, width, setup.random));

  const auto loss = [=](const MicroBatch& batch) {
    const at::Tensor tokens = batch.random.normal({32, width}).to(batch.device);
    const Autocast amp = batch.autocast();
    return at::mse_loss(experts->forward(gate->forward(tokens)), tokens);
  };
  const auto agreement = [=](const Step& step) {
    const at::Tensor chosen = gate->forward(held_out.to(step.device())).cpu();
    return (chosen == intended).all(1).to(at::kFloat).mean().item<double>();
  };
  return {
      .model = model,
      .loss = loss,
      .optimizer = {.algorithm = Algorithm::adam, .learning_rate = 1e-2},
      .measure = Measure{.name = "share of tokens that reach their experts", .take = agreement}};
}

const RegisteredScenario scenario{{
    .name = "bf16_router_bias",
    .source = "https://github.com/sgl-project/sglang/pull/37133",
    .precisions = {fp32, bf16},
    .guards = {none, fp32_bias},
    .scalers = {off},
    .steps = 8,
    .task = fine_tuning_the_experts,
    .expect =
        [](const Cell& cell) {
          return cell.precision == bf16 && cell.guard == none ? diverged : healthy;
        },
    .cost = 0.05,
}};

const RegisteredEntry entry{{
    .failing_cell = "bf16_router_bias/emu_a100/bf16/none/off",
    .symptom = Symptom::hidden_from_the_loss,
    .sign = "tokens go to the wrong experts",
    .explanations = {{.fix = "remedy"}},
    .construction = R"(
**Reported** in [sglang#37133](https://github.com/sgl-project/sglang/pull/37133): GLM-5.2's 238
distinct biases, from 6.817 to 7.063, collapse into 8, and 98.5% of tokens select another set of
experts. **The fix, `fp32_bias`,** is that pull request's.

**Constructed.** The report is about serving. Here a frozen gate picks 8 of 256 experts, with biases
drawn from that band. Each expert is one vector, and they train under Adam for 8 steps. The measure
is the share of 128 held-out tokens that get the checkpoint's choice of experts. `bf16/none/off` is
`diverged`, with 0.27 to 0.43; every other cell has 1.

**Unknown.** The spread of the real scores. The closer they are, the more tokens go astray.
)",
}};

}  // namespace
}  // namespace amp_regress::bf16_router_bias_scenario
