// A padding mask of -1e9 becomes -inf in fp16. That is harmless until a sequence is all padding:
// the softmax of nothing but -inf is NaN.
#include <ATen/ATen.h>

#include "harness/suite/scenario.h"
#include "models/attention_network.h"
#include "scenarios/classification.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

constexpr std::int64_t sequences = 8;
constexpr std::int64_t length = 8;

const Guard fp32_mask{.name = "fp32_mask",
                      .change = "add the attention mask in fp32",
                      .pytorch = "weights = (scores.float() + mask).softmax(-1)"};

Task tagging(const Setup& setup) {
  // Sequence i has i tokens, so the first is all padding.
  const at::Tensor is_token =
      (at::arange(length) < at::arange(sequences).unsqueeze(1)).to(at::kFloat);
  const at::Tensor padding = ((1 - is_token) * -1e9).unsqueeze(1);
  const auto masked_scores = [padding, guarded = setup.uses(fp32_mask)](const at::Tensor& queries,
                                                                        const at::Tensor& keys) {
    const at::Tensor scores = models::scaled_scores(queries, keys);
    const at::Tensor mask = padding.to(scores.device());
    return guarded ? scores.to(at::kFloat) + mask : scores + mask.to(scores.scalar_type());
  };
  const auto network = std::make_shared<models::AttentionNetwork>(
      models::AttentionNetworkOptions{.inputs = Teacher::features,
                                      .head_size = 16,
                                      .outputs = Teacher::classes,
                                      .scores = masked_scores},
      setup.random);

  const auto loss = [network, is_token, teacher = Teacher(setup.random)](const MicroBatch& batch) {
    const Examples tokens = teacher.draw(batch.random, sequences * length);
    const at::Tensor inputs = tokens.inputs.view({sequences, length, -1}).to(batch.device);
    const at::Tensor weights = (is_token / is_token.sum()).flatten().to(batch.device);
    const Autocast amp = batch.autocast();
    const at::Tensor logits = network->forward(inputs).flatten(0, 1);
    const at::Tensor losses =
        at::cross_entropy_loss(logits, tokens.labels.to(batch.device), {}, at::Reduction::None);
    return (losses * weights).sum();
  };
  return {.model = network,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::adam, .learning_rate = 1e-2}};
}

const RegisteredScenario scenario{{
    .name = "attention_mask_overflow",
    .source = "https://github.com/NVIDIA/apex/issues/93",
    .precisions = {fp32, bf16, fp16},
    .guards = {none, fp32_mask},
    .steps = 32,
    .task = tagging,
    .expect =
        [](const Cell& cell) {
          return cell.precision == fp16 && cell.guard == none ? nonfinite_loss : healthy;
        },
    .cost = 0.05,
}};

}  // namespace
}  // namespace amp_regress
