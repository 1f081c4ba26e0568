// Each sync with the rollout engine adds a LoRA adapter to the frozen bf16 weights, and subtracts
// it again. The two roundings do not cancel, so the base model drifts away from the one that the
// adapter will be shipped for.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>

#include "scenarios/common/catalogue.h"
#include "scenarios/common/classification.h"

namespace amp_regress::bf16_lora_merge_scenario {
namespace {

using namespace scenario_terms;

constexpr std::int64_t width = 64;
constexpr std::int64_t rank = 4;

const Guard merge_into_copy{.name = "merge_into_copy",
                            .change = "merge the adapter into a copy of the weights",
                            .pytorch = "merged = base.weight + delta  # not base.weight += delta"};

struct Lora : models::Layer {
  explicit Lora(const Setup& setup)
      : base(register_parameter(
            "base", setup.random.normal({width, Teacher::features}, 0, 0.05).to(setup.dtype),
            /*requires_grad=*/false)),
        down(register_parameter("down", setup.random.normal({rank, Teacher::features}, 0, 0.25))),
        up(register_parameter("up", at::zeros({width, rank}))) {}

  at::Tensor compute(const at::Tensor& x) override {
    return at::linear(x.to(base.scalar_type()), base) + at::linear(at::linear(x, down), up);
  }

  [[nodiscard]] at::Tensor delta() const { return at::mm(up, down).to(base.scalar_type()); }

  at::Tensor base;
  at::Tensor down;
  at::Tensor up;
};

Task adapting_a_frozen_model(const Setup& setup) {
  const auto lora = std::make_shared<Lora>(setup);
  const auto model = std::make_shared<models::Sequential>(std::vector<models::LayerPointer>{
      lora, std::make_shared<models::Activation>(at::relu),
      std::make_shared<models::Linear>(width, Teacher::classes, setup.random)});

  const auto loss = [model, teacher = Teacher(setup.random)](const MicroBatch& batch) {
    return classification_loss(*model, teacher.draw(batch.random), batch);
  };
  const at::Tensor served = at::zeros({width, Teacher::features});
  const auto sync = [=, guarded = setup.uses(merge_into_copy)](Step&) {
    const at::Tensor delta = lora->delta();
    if (guarded) {
      served.copy_(lora->base + delta);
    } else {
      served.copy_(lora->base.add_(delta));
      lora->base.sub_(delta);
    }
  };
  // In fp32 the roundings do not cancel either, but they stay far below this bound.
  const auto intact = [lora, loaded = lora->base.clone()](const Step&) {
    const at::Tensor drift = lora->base.to(at::kCPU, at::kFloat) - loaded;
    return (drift.abs() < 1e-5).to(at::kFloat).mean().item<double>();
  };
  return {.model = model,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::adamw, .learning_rate = 1e-2},
          .after_step = sync,
          .measure = Measure{.name = "share of frozen weights that are intact", .take = intact},
          .state = {{"served", served}}};
}

const RegisteredScenario scenario{{
    .name = "bf16_lora_merge",
    .source = "https://github.com/huggingface/trl/issues/6688",
    .precisions = {fp32, bf16},
    .guards = {none, merge_into_copy},
    .scalers = {off},
    .steps = 20,
    .task = adapting_a_frozen_model,
    .expect =
        [](const Cell& cell) {
          return cell.precision == bf16 && cell.guard == none ? diverged : healthy;
        },
    .cost = 0.05,
}};

const RegisteredEntry entry{{
    .failing_cell = "bf16_lora_merge/emu_a100/bf16/none/off",
    .symptom = Symptom::hidden_from_the_loss,
    .sign = "frozen weights drift under LoRA",
    .explanations = {{.fix = "remedy"}},
    .construction = R"(
**Reported** in [trl#6688](https://github.com/huggingface/trl/issues/6688), for GRPO with vLLM: one
merge and unmerge changes 17% of a bf16 layer's weights, and the largest drift grows with each.
**The fix, `merge_into_copy`,** is this project's.

**Constructed.** A frozen 16-64 layer with an adapter of rank 4 learns to classify, under AdamW at
1e-2 for 20 steps, and is synced after each. The measure is the share of frozen weights within 1e-5
of those that were loaded. `bf16/none/off` is `diverged`, with 0.40 to 0.46; every other cell has 1.

**Unknown.** What the drift costs in reward. The rebuild shows only the drift.
)",
}};

}  // namespace
}  // namespace amp_regress::bf16_lora_merge_scenario
