// A vocoder's harmonic source takes the sine of a phase that is never wrapped. Long before it
// overflows, fp16's steps are wider than the phase's advance from one sample to the next, and the
// tone turns to noise.
#include <ATen/ATen.h>
#include <amp_regress/scenario.h>

#include <numbers>

#include "models/formula.h"
#include "scenarios/common/catalogue.h"

namespace amp_regress::fp16_vocoder_phase_scenario {
namespace {

using namespace scenario_terms;

constexpr double sample_rate = 24000;
constexpr std::int64_t harmonics = 9;
constexpr std::int64_t samples_per_batch = 256;
constexpr std::int64_t samples_per_utterance = 96000;
constexpr double full_turn = 2 * std::numbers::pi;

const Guard wrap_phase{.name = "wrap_phase",
                       .change = "wrap the phase to one cycle before it is cast",
                       .pytorch =
                           "cycles = (f0.double() / rate).cumsum(1) * orders % 1\n"
                           "sines = (2 * torch.pi * cycles.to(f0.dtype)).sin()"};

// How many cycles each harmonic of a steady pitch has run, at random moments of an utterance.
at::Tensor draw_cycles(Random& random) {
  const at::Tensor samples = random.integers({samples_per_batch, 1}, samples_per_utterance);
  const at::Tensor pitch = random.uniform({samples_per_batch, 1}, 180, 220).to(at::kDouble);
  return samples * pitch / sample_rate * at::arange(1, harmonics + 1);
}

models::LayerPointer harmonic_source(bool guarded) {
  return std::make_shared<models::Formula>([guarded](const at::Tensor& cycles) {
    const at::ScalarType dtype = autocast_dtype(cycles.device().type()).value_or(at::kFloat);
    return (full_turn * (guarded ? cycles.frac() : cycles).to(dtype)).sin();
  });
}

Task learning_a_timbre(const Setup& setup) {
  const auto model = std::make_shared<torch::nn::Module>();
  const auto source = model->register_module("source", harmonic_source(setup.uses(wrap_phase)));
  const auto mix =
      model->register_module("mix", std::make_shared<models::Linear>(harmonics, 1, setup.random));

  const at::Tensor timbre = setup.random.uniform({harmonics}, 0.2, 0.6);
  const auto loss = [=](const MicroBatch& batch) {
    const at::Tensor cycles = draw_cycles(batch.random);
    const at::Tensor voice = ((full_turn * cycles).sin() * timbre).sum(1, /*keepdim=*/true);
    const at::Tensor recording = voice.to(at::kFloat) + batch.random.normal(voice.sizes(), 0, 0.1);
    const Autocast amp = batch.autocast();
    const at::Tensor sines = source->forward(cycles.to(batch.device, at::kFloat));
    return at::mse_loss(mix->forward(sines), recording.to(batch.device));
  };
  return {.model = model, .loss = loss, .optimizer = {.learning_rate = 0.4}};
}

const RegisteredScenario scenario{{
    .name = "fp16_vocoder_phase",
    .source = "https://github.com/hexgrad/kokoro/pull/353",
    .precisions = {fp32, fp16},
    .guards = {none, wrap_phase},
    .scalers = {off},
    .steps = 20,
    .task = learning_a_timbre,
    .expect =
        [](const Cell& cell) {
          return cell.precision == fp16 && cell.guard == none ? diverged : healthy;
        },
    .cost = 0.05,
}};

const RegisteredEntry entry{{
    .failing_cell = "fp16_vocoder_phase/emu_a100/fp16/none/off",
    .symptom = Symptom::loss_too_high,
    .sign = "a vocoder's tones turn to noise",
    .explanations = {{.cause = "lost_precision", .site = "forward/source/*", .fix = "remedy"}},
    .construction = R"(
**Reported** in [kokoro#353](https://github.com/hexgrad/kokoro/pull/353): in fp16, the source's
correlation with its fp32 output falls to 0.006 within 10 seconds. **The fix, `wrap_phase`,** has
the idea of that pull request, which keeps the phase as a wrapping integer.

**Constructed.** The report is about inference. Here SGD learns the weights of 9 harmonics for 20
steps, from 256 moments at a time of utterances that last 4 seconds. The pitch is steady, near 200
Hz, so the phase is a product and not a running sum. `fp16/none/off` is `diverged`, to 64 to 97
times the control's loss.
)",
}};

}  // namespace
}  // namespace amp_regress::fp16_vocoder_phase_scenario
