// The rotary embedding gets its angles from a product of positions and frequencies, which autocast
// runs in bf16. From 4,096 on, bf16 counts in steps of 32, so neighbouring positions all get the
// same rotation.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>

#include "models/attention_network.h"
#include "models/formula.h"
#include "scenarios/common/catalogue.h"

namespace amp_regress::bf16_rotary_positions_scenario {
namespace {

using namespace scenario_terms;

constexpr std::int64_t symbols = 8;
constexpr std::int64_t head_size = 16;
constexpr std::int64_t first_position = 4096;
constexpr std::int64_t length = 8;

const Guard fp32_angles{.name = "fp32_angles",
                        .change = "compute the rotary angles in fp32",
                        .pytorch =
                            "with torch.autocast(\"cuda\", enabled=False):\n"
                            "    angles = positions.float()[:, None] @ inv_freq.float()[None, :]"};

models::LayerPointer rotary_embedding(bool guarded) {
  const at::Tensor positions =
      at::arange(first_position, first_position + length, at::kFloat).unsqueeze(1);
  const at::Tensor frequencies =
      at::pow(10000, at::arange(0, head_size, 2, at::kFloat) / -head_size).unsqueeze(0);
  const auto angles_on = [=](at::Device device) {
    std::optional<Autocast> off;
    if (guarded) off.emplace(device.type(), std::nullopt);
    return at::mm(positions.to(device), frequencies.to(device));
  };
  return std::make_shared<models::Formula>([angles_on](const at::Tensor& x) {
    const at::Tensor angles = angles_on(x.device()).repeat({1, 2});
    const auto halves = x.chunk(2, -1);
    const at::Tensor straight = x * angles.cos().to(x.scalar_type());
    const at::Tensor turned = at::cat({-halves[1], halves[0]}, -1);
    return straight + turned * angles.sin().to(x.scalar_type());
  });
}

// Each position has to name the symbol before it, which takes attention by position.
Task recalling_the_previous_symbol(const Setup& setup) {
  const auto network = std::make_shared<models::AttentionNetwork>(
      models::AttentionNetworkOptions{.inputs = symbols,
                                      .head_size = head_size,
                                      .outputs = symbols,
                                      .scores = models::scaled_scores,
                                      .rotary = rotary_embedding(setup.uses(fp32_angles))},
      setup.random);
  const auto loss = [network](const MicroBatch& batch) {
    const at::Tensor text = batch.random.integers({16, length}, symbols);
    const at::Tensor inputs = at::one_hot(text, symbols).to(batch.device, at::kFloat);
    const at::Tensor previous = text.slice(1, 0, -1).flatten().to(batch.device);
    const Autocast amp = batch.autocast();
    const at::Tensor logits = network->forward(inputs).slice(1, 1).flatten(0, 1);
    // Smoothing keeps the final loss away from zero, where a ratio would mean nothing.
    return at::cross_entropy_loss(logits, previous, {}, at::Reduction::Mean, /*ignore_index=*/-100,
                                  /*label_smoothing=*/0.1);
  };
  return {.model = network,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::adam, .learning_rate = 3e-2}};
}

const RegisteredScenario scenario{{
    .name = "bf16_rotary_positions",
    .source = "https://github.com/huggingface/transformers/pull/29285",
    .precisions = {fp32, bf16},
    .guards = {none, fp32_angles},
    .scalers = {off},
    .steps = 120,
    .task = recalling_the_previous_symbol,
    .expect =
        [](const Cell& cell) {
          return cell.precision == bf16 && cell.guard == none ? diverged : healthy;
        },
    .cost = 0.3,
}};

const RegisteredEntry entry{{
    .failing_cell = "bf16_rotary_positions/emu_a100/bf16/none/off",
    .symptom = Symptom::loss_too_high,
    .sign = "long contexts in bf16",
    .explanations = {{.cause = "lost_precision",
                      .site = "forward/*rotary/aten::_to_copy",
                      .fix = "fp32_modules"}},
    .construction = R"(
**Reported** in [transformers#29285](https://github.com/huggingface/transformers/pull/29285): under
bf16 autocast, the rotary embeddings of Llama and Gemma lose precision, and the loss stays higher.
**The fix, `fp32_angles`,** switches autocast off for the angles.

**Constructed.** One head of size 16 has to name the previous of 8 symbols, at positions 4,096 to
4,103, under Adam at 3e-2 for 120 steps. Label smoothing of 0.1 puts a floor of 0.47 under the loss.
`bf16/none/off` is `diverged`, with a final loss of 1.73 to 1.80 against the control's 0.47 to 0.49.
The task depends on nothing but position, so the harm is at its largest.
)",
}};

}  // namespace
}  // namespace amp_regress::bf16_rotary_positions_scenario
