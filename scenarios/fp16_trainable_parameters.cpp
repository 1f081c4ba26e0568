// Validation moves its pipeline to fp16, and the pipeline shares the model that is in training. The
// next gradients are fp16, and the scaler refuses to unscale those.
#include <ATen/ATen.h>

#include "harness/suite/scenario.h"
#include "scenarios/classification.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

constexpr std::int64_t first_validation = 25;

const Guard keep_fp32{
    .name = "keep_fp32",
    .change = "leave the trainable parameters in fp32, and validate under autocast",
    .pytorch = "pipeline.to(device)  # without dtype=torch.float16"};

Task training_with_validation(const Setup& setup) {
  // Adam's fp32 moments would refuse the fp16 gradients even without a scaler.
  Task task = mlp_classification(setup.random, {.learning_rate = 0.3});
  const at::ScalarType pipeline_dtype = setup.uses(keep_fp32) ? at::kFloat : setup.dtype;
  task.before_step = [model = task.model, pipeline_dtype](Step& step) {
    if (step.index() >= first_validation) model->to(pipeline_dtype);
  };
  return task;
}

const RegisteredScenario scenario{{
    .name = "fp16_trainable_parameters",
    .source = "https://github.com/huggingface/diffusers/pull/13895",
    .precisions = {fp32, fp16},
    .guards = {none, keep_fp32},
    .steps = 40,
    .task = training_with_validation,
    .expect =
        [](const Cell& cell) {
          const bool is_cast = cell.precision == fp16 && cell.guard == none;
          return is_cast && cell.scaler == dynamic ? error : healthy;
        },
    .expected_error = "cannot unscale fp16 gradients",
    .cost = 0.05,
}};

}  // namespace
}  // namespace amp_regress
