// After model.half(), Adam's state is fp16 too. The second moment of a small gradient rounds to
// zero, and so does eps = 1e-8, so the first update divides by zero although every gradient is
// finite.
#include <ATen/ATen.h>

#include "harness/suite/scenario.h"
#include "scenarios/classification.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

const Guard larger_eps{.name = "larger_eps",
                       .change = "give Adam an eps that fp16 can hold",
                       .pytorch = "optimizer = torch.optim.Adam(model.parameters(), eps=1e-4)"};

Task training_without_master_weights(const Setup& setup) {
  Task task = mlp_classification(setup.random, {.algorithm = Algorithm::adam,
                                                .learning_rate = 1e-3,
                                                .eps = setup.uses(larger_eps) ? 1e-4 : 1e-8});
  task.model->to(setup.dtype);
  return task;
}

const RegisteredScenario scenario{{
    .name = "adam_eps_underflow",
    .source = "https://github.com/pytorch/pytorch/issues/8860",
    .precisions = {fp32, bf16, fp16},
    .guards = {none, larger_eps},
    .scalers = {off},
    .steps = 120,
    .task = training_without_master_weights,
    .expect =
        [](const Cell& cell) {
          return cell.precision == fp16 && cell.guard == none ? nonfinite_loss : healthy;
        },
    .cost = 0.05,
}};

}  // namespace
}  // namespace amp_regress
