// A segmentation model's fp16 output reaches cross-entropy outside autocast. The sum over 65,536
// pixels and their count both pass 65,504, so the mean is inf / inf.
#include <ATen/ATen.h>

#include "harness/suite/scenario.h"
#include "harness/training/guards.h"
#include "models/small_networks.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

constexpr std::int64_t classes = 6;

const Guard fp32_outputs{.name = "fp32_outputs",
                         .change = "convert the model's output to fp32 ahead of the loss",
                         .pytorch = "loss = F.cross_entropy(logits.float(), labels)"};

Task segmentation(const Setup& setup) {
  const auto network = std::make_shared<models::Segmenter>(16, classes, setup.random);
  const at::Tensor palette = setup.random.normal({classes, 3});
  const auto loss = [network, palette,
                     guarded = setup.uses(fp32_outputs)](const MicroBatch& batch) {
    // Squares of 16 x 16 pixels, each in its class's colour.
    const at::Tensor labels =
        batch.random.integers({4, 8, 8}, classes).repeat_interleave(16, 1).repeat_interleave(16, 2);
    const at::Tensor images = at::embedding(palette, labels).permute({0, 3, 1, 2}).contiguous() +
                              batch.random.normal({4, 3, 128, 128}, 0, 0.3);
    at::Tensor logits;
    {
      const Autocast amp = batch.autocast();  // The framework wraps the model, and not the loss.
      logits = network->forward(images.to(batch.device));
    }
    return at::cross_entropy_loss(guarded ? output_in_fp32(logits) : logits,
                                  labels.to(batch.device));
  };
  return {.model = network,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::adam, .learning_rate = 3e-3}};
}

const RegisteredScenario scenario{{
    .name = "fp16_loss_reduction",
    .source = "https://github.com/huggingface/accelerate/pull/134",
    .guards = {none, fp32_outputs},
    .steps = 12,
    .task = segmentation,
    .expect =
        [](const Cell& cell) {
          return cell.precision == fp16 && cell.guard == none ? nonfinite_loss : healthy;
        },
    .skip =
        [](const Cell& cell) {
          const bool is_idle = cell.guard == fp32_outputs && cell.precision == fp32;
          return is_idle ? "in fp32 the output is fp32 already" : "";
        },
}};

}  // namespace
}  // namespace amp_regress
