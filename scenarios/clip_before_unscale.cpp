// The script clips the gradients while they still carry the loss scale. Unscaling then leaves a
// norm of 1/65,536, and SGD all but stands still, in any precision. Adam would hide it.
#include <ATen/ATen.h>

#include "harness/suite/scenario.h"
#include "harness/training/clipping.h"
#include "scenarios/classification.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

const Guard unscale_first{.name = "unscale_first",
                          .change = "unscale the gradients before clipping them",
                          .pytorch =
                              "scaler.unscale_(optimizer)\n"
                              "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)"};

Task clipped_training(const Setup& setup) {
  Task task = mlp_classification(setup.random, {.learning_rate = 0.3});
  task.after_backward = [guarded = setup.uses(unscale_first)](Step& step) {
    if (guarded) step.unscale();
    clip_grad_norm(step.gradients(), 1);
  };
  return task;
}

const RegisteredScenario scenario{{
    .name = "clip_before_unscale",
    .source = "https://github.com/milesial/Pytorch-UNet/issues/468",
    .precisions = {fp32, fp16},
    .guards = {none, unscale_first},
    .steps = 50,
    .task = clipped_training,
    .expect =
        [](const Cell& cell) {
          return cell.scaler == dynamic && cell.guard == none ? diverged : healthy;
        },
    .cost = 0.05,
}};

}  // namespace
}  // namespace amp_regress
