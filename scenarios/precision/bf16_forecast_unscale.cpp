// A forecaster works on a normalised series, restores its level in fp32, and casts the result back
// to the model's bf16. Near 100,000, bf16 counts in steps of 512, which is more than the series
// varies. The loss is taken ahead of that cast, and looks fine.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>

#include <numbers>

#include "models/small_networks.h"
#include "scenarios/common/catalogue.h"

namespace amp_regress::bf16_forecast_unscale_scenario {
namespace {

using namespace scenario_terms;

constexpr std::int64_t context_hours = 24;
constexpr std::int64_t forecast_hours = 8;
constexpr std::int64_t batch_size = 32;

const Guard fp32_forecast{.name = "fp32_forecast",
                          .change = "leave the forecast in fp32 once it is unscaled",
                          .pytorch = "forecast = scaled.float() * spread + level"};

struct Series {
  at::Tensor context;
  at::Tensor future;
};

// A daily cycle of ±100 with noise, on a level between 100,000 and 200,000.
Series draw_series(Random& random) {
  const at::Tensor hours =
      at::arange(context_hours + forecast_hours) + random.uniform({batch_size, 1}, 0, 24);
  const at::Tensor level = random.uniform({batch_size, 1}, 1e5, 2e5);
  const at::Tensor values =
      level + 100 * (hours * (std::numbers::pi / 12)).sin() + random.normal(hours.sizes(), 0, 10);
  return {.context = values.slice(1, 0, context_hours), .future = values.slice(1, context_hours)};
}

at::Tensor level_of(const at::Tensor& context) { return context.mean(1, /*keepdim=*/true); }

at::Tensor spread_of(const at::Tensor& context) {
  return (context - level_of(context)).square().mean(1, /*keepdim=*/true).sqrt();
}

at::Tensor normalised(const at::Tensor& values, const at::Tensor& context) {
  return (values - level_of(context)) / spread_of(context);
}

struct Forecaster : models::Layer {
  explicit Forecaster(const Setup& setup)
      : body(register_module("body", std::make_shared<models::Mlp>(context_hours, 32,
                                                                   forecast_hours, setup.random))),
        guarded(setup.uses(fp32_forecast)) {}

  at::Tensor compute(const at::Tensor& context) override {
    const at::Tensor scaled = body->forward(normalised(context, context));
    const at::Tensor forecast = scaled.to(at::kFloat) * spread_of(context) + level_of(context);
    return guarded ? forecast : forecast.to(scaled.scalar_type());
  }

  models::LayerPointer body;
  bool guarded;
};

Task forecasting(const Setup& setup) {
  const auto model = std::make_shared<torch::nn::Module>();
  const auto forecaster = model->register_module("forecaster", std::make_shared<Forecaster>(setup));

  const auto loss = [forecaster](const MicroBatch& batch) {
    const auto [context, future] = draw_series(batch.random);
    const at::Tensor inputs = normalised(context, context).to(batch.device);
    const at::Tensor targets = normalised(future, context).to(batch.device);
    const Autocast amp = batch.autocast();
    return at::mse_loss(forecaster->body->forward(inputs), targets);
  };
  const auto error = [forecaster, held_out = draw_series(setup.random)](const Step& step) {
    const Autocast amp = step.autocast();
    const at::Tensor forecast = forecaster->forward(held_out.context.to(step.device()));
    return (forecast - held_out.future.to(step.device())).abs().mean().item<double>();
  };
  return {.model = model,
          .loss = loss,
          .optimizer = {.algorithm = Algorithm::adam, .learning_rate = 1e-2},
          .measure = Measure{.name = "mean absolute error of the forecasts", .take = error}};
}

const RegisteredScenario scenario{{
    .name = "bf16_forecast_unscale",
    .source = "https://github.com/amazon-science/chronos-forecasting/pull/532",
    .precisions = {fp32, bf16},
    .guards = {none, fp32_forecast},
    .scalers = {off},
    .steps = 20,
    .task = forecasting,
    .expect =
        [](const Cell& cell) {
          return cell.precision == bf16 && cell.guard == none ? diverged : healthy;
        },
    .cost = 0.05,
}};

const RegisteredEntry entry{{
    .failing_cell = "bf16_forecast_unscale/emu_a100/bf16/none/off",
    .symptom = Symptom::hidden_from_the_loss,
    .sign = "forecasts come out in steps",
    .explanations = {{.fix = "remedy"}},
    .construction = R"(
**Reported** in
[chronos-forecasting#532](https://github.com/amazon-science/chronos-forecasting/pull/532): at a
level of 100,000 and a variation of 100, a bf16 model's forecasts are up to 252 off. **The fix,
`fp32_forecast`,** is that pull request's.

**Constructed.** The report is about inference. Here a 24-32-8 network also learns a daily cycle of
±100, on levels from 100,000 to 200,000, under Adam at 1e-2 for 20 steps. The measure is the mean
absolute error of 32 held-out forecasts. `bf16/none/off` is `diverged`, with 172 to 226 against the
control's 16 to 18.
)",
}};

}  // namespace
}  // namespace amp_regress::bf16_forecast_unscale_scenario
