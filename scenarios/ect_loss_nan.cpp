// Easy Consistency Tuning in fp16 with a fixed loss scale trains well for a long time, and then
// turns NaN. Each stage halves t - r, the loss's divisor, and so doubles the gradients.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/suite/scenario.h"
#include "harness/training/guards.h"
#include "models/denoiser.h"
#include "scenarios/gtx16.h"

namespace amp_regress {
namespace {

using namespace scenario_terms;

constexpr std::int64_t image_count = 16;  // All are seen in each step.
constexpr int micro_batches = 2;
constexpr std::int64_t micro_batch_size = image_count / micro_batches;
constexpr std::int64_t images_per_tick = 80;
constexpr std::int64_t ticks_per_stage = 5;

// It hides the overflow and cures nothing, so it offers no change.
const Guard nan_to_num{.name = "nan_to_num"};

at::Tensor smooth_images(Random& random) {
  return at::upsample_bilinear2d(random.uniform({image_count, 3, 2, 2}, -1, 1), {8, 8},
                                 /*align_corners=*/true);
}

at::Tensor noise_levels(const MicroBatch& batch, std::int64_t count) {
  return batch.random.normal({count, 1, 1, 1}, -1.1, 2).exp();
}

// ECT starts from a diffusion model.
Task denoising(const Setup& setup) {
  const at::Tensor images = smooth_images(setup.random);
  const auto network = std::make_shared<models::Denoiser>(models::DenoiserOptions{}, setup.random);
  const auto loss = [network, images](const MicroBatch& batch) {
    const at::Tensor t = noise_levels(batch, image_count);
    const at::Tensor noisy = images + t * batch.random.normal(images.sizes());
    const at::Tensor edm_weight = 1 / (t * t) + 1 / (0.5 * 0.5);
    return (edm_weight * (network->forward(noisy, t, at::kFloat) - images).square()).mean();
  };
  return {.model = network,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::adam, .learning_rate = 3e-3}};
}

at::Tensor ect_loss(models::Denoiser& network, const at::Tensor& images, const MicroBatch& batch) {
  const std::int64_t seen = batch.position * micro_batch_size;
  const auto stage = static_cast<int>(seen / images_per_tick / ticks_per_stage);
  const at::Tensor clean = images.narrow(0, seen % image_count, micro_batch_size).to(batch.device);
  const at::Tensor t = noise_levels(batch, micro_batch_size).to(batch.device);
  const at::Tensor r = (t * (1 - (1 + 8 * at::sigmoid(-t)) / std::ldexp(2, stage))).clamp_min(0);
  const at::Tensor noise = batch.random.normal(clean.sizes()).to(batch.device);

  const Random before_dropout = batch.random;
  const at::Tensor student = network.forward(clean + t * noise, t, batch.dtype);
  batch.random = before_dropout;  // The teacher gets the same mask.
  at::Tensor teacher;
  {
    const at::NoGradGuard no_grad;
    const at::Tensor level = at::where(r > 0, r, t);  // The network takes no level of 0.
    teacher = at::where(r > 0, network.forward(clean + level * noise, level, batch.dtype), clean);
  }
  const at::Tensor distance = (student - teacher).square().flatten(1).sum(1).sqrt();
  return (distance / (t - r).flatten()).mean();
}

Task consistency_tuning(const Setup& setup) {
  const at::Tensor images = smooth_images(setup.random);
  const auto network = std::make_shared<models::Denoiser>(models::DenoiserOptions{}, setup.random);
  const Hook replace = [](Step& step) { replace_nonfinite(step.gradients()); };
  return {.model = network,
          .loss = [=](const MicroBatch& batch) { return ect_loss(*network, images, batch); },
          .optimizer = {.algorithm = Algorithm::radam, .learning_rate = 1e-4},
          .micro_batches = micro_batches,
          // RAdam's first steps are not normalised, so a scale that stays in would multiply them.
          .schedule =
              [](std::int64_t taken) { return std::min(1.0, static_cast<double>(taken + 1) / 50); },
          .ema_decay = 0.99,
          .scaling = {.static_scale = 1000, .divide_static_scale_out = false},
          .after_backward = setup.uses(nan_to_num) ? replace : nullptr};
}

Outcome expected_outcome(const Cell& cell) {
  if (cell.precision == fp16 && cell.scaler != off) {
    // Ahead of the scaler's check, nan_to_num hides every overflow, so no step is skipped.
    if (cell.guard == nan_to_num) return nonfinite_grads;
    if (cell.scaler == fixed) return nonfinite_loss;
  }
  // bf16's rounding comes to outweigh t - r, and the loss climbs. So does that of fp16 sums.
  const bool is_coarse =
      cell.precision == bf16 || (cell.precision == fp16 && convolves_in_fp16(cell.gpu));
  return is_coarse ? diverged : healthy;
}

const RegisteredScenario scenario{{
    .name = "ect_loss_nan",
    .source = "https://github.com/locuslab/ect/issues/12",
    .guards = {none, nan_to_num},
    .scalers = {off, fixed, dynamic},
    .steps = 250,
    .sound_steps = 50,
    .pretraining = Pretraining{.steps = 150, .task = denoising},
    .task = consistency_tuning,
    .expect = expected_outcome,
    .skip =
        [](const Cell& cell) {
          const bool is_idle = cell.guard == nan_to_num && cell.precision != fp16;
          return is_idle ? "only fp16 overflows here, so nan_to_num has nothing to replace" : "";
        },
    .note =
        [](const Trace& trace) {
          const auto step = first_bad_loss_step(trace);
          return step ? fmt::format("the loss turned NaN at tick {} (step {})",
                                    *step * image_count / images_per_tick, *step)
                      : "";
        },
    // Midway between fp16's rise with fp32 sums, under 10%, and with fp16 sums, about 25%.
    .divergence_bound = 0.15,
    .cost = 2.5,
}};

}  // namespace
}  // namespace amp_regress
