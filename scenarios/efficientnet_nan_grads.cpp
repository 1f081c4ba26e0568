// Fine-tuning EfficientNet-B0 under fp16 autocast gives NaN gradients while the loss stays finite.
// Batch norm's backward pass divides by the deviation of its input, so behind a nearly dead filter
// it amplifies gradients up to 316 times. They pass 65,504 even at a loss scale of 1.
#include <ATen/ATen.h>

#include "harness/suite/scenario.h"
#include "harness/training/guards.h"
#include "models/efficientnet.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

constexpr std::int64_t classes = 1000;
constexpr std::int64_t batch_size = 4;
constexpr std::int64_t side = 64;
constexpr std::int64_t bands = 8;

const Guard fp32_features{.name = "fp32_features",
                          .change = "run the feature extractor in fp32 while training in fp16",
                          .pytorch =
                              "with torch.autocast(\"cuda\", enabled=False):\n"
                              "    features = model.features(images.float())"};

// Fresh weights do not fail. Training with weight decay leaves dead filters and uneven gains.
void age_like_a_trained_network(const torch::nn::Module& network, Random& random) {
  for (const auto& module : network.modules(/*include_self=*/false)) {
    if (const auto* conv = module->as<models::Conv2d>(); conv != nullptr && !conv->bias.defined()) {
      const at::Tensor dead = random.bernoulli({conv->weight.size(0), 1, 1, 1}, 0.3);
      conv->weight.detach().mul_(at::where(dead > 0, 1e-3, 1.0));
    } else if (const auto* norm = module->as<models::BatchNorm2d>()) {
      norm->weight.detach().copy_(random.uniform(norm->weight.sizes(), 0.5, 16));
    }
  }
}

// Noise, with one brighter band of frequencies, which is the label.
at::Tensor spectrograms(const at::Tensor& labels, Random& random) {
  const at::Tensor band_of_row = at::arange(side).floor_divide(side / bands).view({1, 1, side, 1});
  const at::Tensor call = band_of_row == labels.view({-1, 1, 1, 1});
  return (random.normal({batch_size, 1, side, side}, 0.35, 0.05) + 0.2 * call).repeat({1, 3, 1, 1});
}

Task fine_tuning(const Setup& setup) {
  const auto network = std::make_shared<models::EfficientNetB0>(classes, setup.random);
  age_like_a_trained_network(*network, setup.random);
  const auto loss = [network, guarded = setup.uses(fp32_features)](const MicroBatch& batch) {
    const at::Tensor labels = batch.random.integers({batch_size}, bands);
    const at::Tensor images = spectrograms(labels, batch.random).to(batch.device);
    const Block features = [&](const at::Tensor& x) { return network->features->forward(x); };
    const Autocast amp = batch.autocast();
    const at::Tensor maps =
        guarded ? in_fp32_when_training_in_fp16(features, images) : features(images);
    return at::cross_entropy_loss(network->classify(maps), labels.to(batch.device));
  };
  return {
      .model = network,
      .loss = loss,
      .optimizer = {.algorithm = Algorithm::adamw, .learning_rate = 1e-6, .weight_decay = 0.01}};
}

const RegisteredScenario scenario{{
    .name = "efficientnet_nan_grads",
    .source = "https://github.com/earthspecies/avex/pull/170",
    .guards = {none, fp32_features},
    .steps = 20,  // A dynamic scaler takes 16 to back off from 65,536 to 1.
    .task = fine_tuning,
    .expect =
        [](const Cell& cell) {
          if (cell.precision != fp16 || cell.guard == fp32_features) return healthy;
          // With no scaler to skip the step, the NaN reaches the weights and then the loss.
          return cell.scaler == dynamic ? nonfinite_grads : nonfinite_loss;
        },
    .skip =
        [](const Cell& cell) {
          const bool is_idle = cell.guard == fp32_features && cell.precision != fp16;
          return is_idle ? "fp32_features acts only under fp16 autocast" : "";
        },
    // This network magnifies any rounding: two correct runs' final losses were up to 11% apart.
    .divergence_bound = 0.5,
    .cost = 4,
}};

}  // namespace
}  // namespace amp_regress
