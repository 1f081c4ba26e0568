// The framework scales the loss, and the script scales it again. Only one of the two scalers
// unscales, so every step that is taken is 65,536 times too long, in any precision.
#include <ATen/ATen.h>

#include "harness/suite/scenario.h"
#include "models/small_networks.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

constexpr std::int64_t features = 16;
constexpr std::int64_t classes = 8;

Task classification(const Setup& setup) {
  const auto network = std::make_shared<models::Mlp>(features, 32, classes, setup.random);
  const at::Tensor teacher = setup.random.normal({features, classes});
  const auto loss = [network, teacher](const MicroBatch& batch) {
    const at::Tensor inputs = batch.random.normal({32, features});
    // Not a matrix product, which would label the data in the cell's own precision.
    const at::Tensor labels = (inputs.unsqueeze(2) * teacher).sum(1).argmax(1);
    const Autocast amp = batch.autocast();
    return at::cross_entropy_loss(network->forward(inputs.to(batch.device)),
                                  labels.to(batch.device));
  };
  return {.model = network,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::sgd, .learning_rate = 0.1, .momentum = 0.9},
          // Short enough that the scale grows within the run, and across its checkpoint.
          .scaling = {.dynamic = {.growth_interval = 40}}};
}

const RegisteredScenario scenario{{
    .name = "double_loss_scaling",
    .source = "https://github.com/huggingface/accelerate/issues/101",
    .scalers = {off, dynamic, twice},
    .steps = 60,
    .task = classification,
    .expect = [](const Cell& cell) { return cell.scaler == twice ? nonfinite_loss : healthy; },
}};

}  // namespace
}  // namespace amp_regress
