// Importing a library switches TF32 on for the whole process. `cdist` expands squared distances
// into a matrix product, whose error is then larger than a small distance's square. Points that
// are close read as equal.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>

#include "models/formula.h"
#include "scenarios/common/catalogue.h"

namespace amp_regress::tf32_small_distances_scenario {
namespace {

using namespace scenario_terms;

constexpr std::int64_t features = 8;
constexpr std::int64_t point_count = 128;  // Up to 25, `cdist` subtracts the points themselves.
constexpr double offset = 0.004;

const Guard leave_tf32_off{
    .name = "leave_tf32_off",
    .precision = [](Precision own, const Gpu&) { return own == tf32 ? fp32 : own; },
    .change = "switch TF32 off again after the import",
    .pytorch = "torch.backends.cuda.matmul.allow_tf32 = False"};

const Guard direct_distances{
    .name = "direct_distances",
    .change = "have cdist subtract the points, without a matrix product",
    .pytorch = "torch.cdist(a, b, compute_mode=\"donot_use_mm_for_euclid_dist\")"};

// Takes the matched points, and below them the true ones.
models::LayerPointer pairwise_distances(bool guarded) {
  return std::make_shared<models::Formula>([guarded](const at::Tensor& points) {
    constexpr std::int64_t without_product = 2;
    const auto sets = points.to(at::kFloat).chunk(2);
    return at::cdist(sets[0], sets[1], 2, guarded ? std::optional(without_product) : std::nullopt);
  });
}

Task refining_matches(const Setup& setup) {
  const auto model = std::make_shared<torch::nn::Module>();
  const auto refiner = model->register_module(
      "refiner", std::make_shared<models::Linear>(features, 2, setup.random));
  const auto distances =
      model->register_module("distances", pairwise_distances(setup.uses(direct_distances)));

  const at::Tensor share_apart = at::zeros({});
  const auto loss = [=](const MicroBatch& batch) {
    const at::Tensor truth = batch.random.uniform({point_count, 2}, -1, 1).to(batch.device);
    const at::Tensor descriptors = batch.random.normal({point_count, features}).to(batch.device);
    const at::Tensor coarse = truth + offset * descriptors.slice(1, 0, 2);
    const Autocast amp = batch.autocast();
    const at::Tensor matches = coarse + offset * refiner->forward(descriptors);
    const at::Tensor errors = distances->forward(at::cat({matches, truth})).diagonal();
    share_apart.copy_((errors.detach() > 1e-9).to(at::kFloat).mean());
    return errors.mean() / offset;
  };
  return {.model = model,
          .loss = loss,
          .optimizer = {.learning_rate = 0.03},
          .measure = Measure{.name = "share of distances that are not zero",
                             .take = [=](const Step&) { return share_apart.item<double>(); }},
          .state = {{"share_apart", share_apart}}};
}

const RegisteredScenario scenario{{
    .name = "tf32_small_distances",
    .source = "https://github.com/naver/croco/pull/18",
    .precisions = {fp32, tf32},
    .guards = {none, leave_tf32_off, direct_distances},
    .scalers = {off},
    .steps = 12,
    .task = refining_matches,
    .expect =
        [](const Cell& cell) {
          return cell.precision == tf32 && cell.guard == none ? diverged : healthy;
        },
    .cost = 0.05,
}};

const RegisteredEntry entry{{
    .failing_cell = "tf32_small_distances/emu_a100/tf32/none/off",
    .symptom = Symptom::hidden_from_the_loss,
    .sign = "`cdist` gives zeros in TF32",
    .explanations = {{.cause = "lost_precision", .site = "forward/distances/*", .fix = "remedy"}},
    .construction = R"(
**Reported** in [croco#18](https://github.com/naver/croco/pull/18): the library sets `allow_tf32`,
and small values from `torch.cdist` go to 0. **The fixes** are `leave_tf32_off`, as in that pull
request, and `direct_distances`, which keeps TF32 for everything else.

**Constructed.** A linear layer refines 128 matches within ±1, which are about 0.005 from the true
points, under SGD for 12 steps. The measure is the share of those distances that are not zero.
`tf32/none/off` is `diverged`, with 0.55 to 0.60 against the control's 1. Its tf32 cells are skipped
on GPUs without TF32.

**Unknown.** The reporter's distances.
)",
}};

}  // namespace
}  // namespace amp_regress::tf32_small_distances_scenario
