// A Dice loss sums fp16 probabilities over every pixel, and one image of 512 x 512 has 262,144 of
// them. Both of its sums pass 65,504, and their quotient is NaN.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>

#include "models/formula.h"
#include "models/small_networks.h"
#include "scenarios/common/catalogue.h"

namespace amp_regress::dice_sum_overflow_scenario {
namespace {

using namespace scenario_terms;

constexpr std::int64_t side = 512;
constexpr std::int64_t patches_per_side = 16;

const Guard fp32_sums{.name = "fp32_sums",
                      .change = "add up the Dice loss's pixels in fp32",
                      .pytorch =
                          "shared = (probabilities * mask).sum(dtype=torch.float32)\n"
                          "total = (probabilities + mask).sum(dtype=torch.float32)"};

at::Tensor at_full_size(const at::Tensor& patches) {
  return at::upsample_nearest2d(patches, {side, side});
}

// Takes each patch's logit, and its label in a second channel.
models::LayerPointer dice_loss(bool guarded) {
  return std::make_shared<models::Formula>([guarded](const at::Tensor& logits_and_labels) {
    const auto channels = logits_and_labels.chunk(2, 1);
    const at::Tensor probabilities = at_full_size(channels[0].sigmoid());
    const at::Tensor mask = at_full_size(channels[1].detach());
    const at::ScalarType dtype = guarded ? at::kFloat : probabilities.scalar_type();
    const at::Tensor shared = (probabilities * mask).sum(dtype);
    return 1 - 2 * shared / (probabilities + mask).sum(dtype);
  });
}

Task segmentation(const Setup& setup) {
  const auto model = std::make_shared<torch::nn::Module>();
  const auto network =
      model->register_module("network", std::make_shared<models::Segmenter>(8, 1, setup.random));
  const auto dice = model->register_module("dice", dice_loss(setup.uses(fp32_sums)));

  const auto loss = [=](const MicroBatch& batch) {
    const at::Tensor labels =
        batch.random.bernoulli({1, 1, patches_per_side, patches_per_side}, 0.7).to(at::kFloat);
    const at::Tensor image =
        labels + batch.random.normal({1, 3, patches_per_side, patches_per_side}, 0, 0.3);
    at::Tensor logits;
    {
      const Autocast amp = batch.autocast();  // It would run the loss's sums in fp32.
      logits = network->forward(image.to(batch.device));
    }
    return dice->forward(at::cat({logits, labels.to(logits)}, 1));
  };
  return {.model = model,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::adam, .learning_rate = 1e-2}};
}

const RegisteredScenario scenario{{
    .name = "dice_sum_overflow",
    .source = "https://github.com/qubvel-org/segmentation_models.pytorch/issues/463",
    .precisions = {fp32, fp16},
    .guards = {none, fp32_sums},
    .steps = 6,
    .task = segmentation,
    .expect =
        [](const Cell& cell) {
          return cell.precision == fp16 && cell.guard == none ? nonfinite_loss : healthy;
        },
    .cost = 0.1,
}};

const RegisteredEntry entry{{
    .failing_cell = "dice_sum_overflow/emu_a100/fp16/none/dynamic",
    .symptom = Symptom::nan_at_once,
    .sign = "a Dice loss on large images",
    .explanations = {{.cause = "result_too_large",
                      .site = "forward/dice/aten::sum",
                      .fix = "remedy"}},
    .construction = R"(
**Reported** in
[segmentation_models.pytorch#463](https://github.com/qubvel-org/segmentation_models.pytorch/issues/463):
for images of 512 x 512, the fp16 sum in `soft_dice_score` is inf, and the loss is NaN. **The fix,
`fp32_sums`,** follows the report's comparison with fp32.

**Constructed.** A two-layer network labels 16 x 16 patches, of which 70% are foreground, under Adam
at 1e-2 for 6 steps. Its probabilities are upsampled to 512 x 512, and the loss runs outside
autocast. `fp16/none/*` is `nonfinite_loss` at step 0.
)",
}};

}  // namespace
}  // namespace amp_regress::dice_sum_overflow_scenario
