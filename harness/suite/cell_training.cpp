#include "harness/suite/cell_training.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <map>
#include <tuple>

#include "harness/dispatch/tensor_elements.h"
#include "harness/gpu/cuda_settings.h"
#include "harness/gpu/installation.h"
#include "harness/io/input_error.h"
#include "harness/trace/tolerance.h"
#include "harness/training/checkpoint.h"
#include "harness/training/op_recorder.h"

namespace amp_regress {
namespace {

std::string message_of(const std::exception& error) {
  const auto* const torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

// Under emulation, whatever the cell's device, so that all start from the same bits.
const State& pretrained_weights(const TrainingPlan& plan, const Pretraining& pretraining) {
  static std::map<std::tuple<const Scenario*, std::uint64_t, int>, State> cache;
  const std::tuple key{plan.cell.scenario, plan.seed, plan.rounding_variant};
  if (!cache.contains(key)) {
    const DeviceScope host(emulated_gpu(profiles().front()), Format::fp32, plan.rounding_variant);
    Trainer trainer(
        [&](Random& random) { return pretraining.task({.guard = none, .random = random}); },
        {.seed = plan.seed, .record_gradients = false});
    for (int step = 0; step < pretraining.steps; ++step) {
      trainer.step();
      plan.on_step();
    }
    for (const auto& [name, tensor] : state_of(trainer.model())) cache[key][name] = tensor.detach();
  }
  return cache[key];
}

// A real GPU's kernels cannot be told to round otherwise, so this is what varies its forward pass.
void vary_last_bits_of_weights(const torch::nn::Module& model, int rounding_variant) {
  Random random(rounding_variant);
  for (const at::Tensor& weight : model.parameters()) {
    weight.detach().mul_(1 + 0x1p-23 * (random.integers(weight.sizes(), 3) - 1));
  }
}

Task make_task(const TrainingPlan& plan, Random& random) {
  const Scenario& scenario = *plan.cell.scenario;
  const Precision precision = plan.cell.effective_precision();
  Task task = scenario.task({.guard = plan.cell.guard,
                             .random = random,
                             .dtype = dtype_of(activation_format_of(precision)),
                             .uses_fp8 = precision == Precision::fp8});
  task.scaling.static_scale = plan.loss_scale.value_or(task.scaling.static_scale);
  if (scenario.pretraining) {
    const State& weights = pretrained_weights(plan, *scenario.pretraining);
    for (const auto& [name, tensor] : state_of(*task.model)) {
      TORCH_CHECK(weights.contains(name), "the pretrained model has no ", name);
      tensor.detach().copy_(weights.at(name));
    }
  }
  if (plan.rounding_variant != 0) vary_last_bits_of_weights(*task.model, plan.rounding_variant);
  if (plan.edit_task) plan.edit_task(task);
  return task;
}

Properties settings_of(const Cell& cell) {
  const Precision precision = cell.effective_precision();
  const auto& pretraining = cell.scenario->pretraining;
  Properties settings{{"precision", std::string(name_of(precision))},
                      {"steps", std::to_string(cell.scenario->steps)},
                      {"pretraining_steps", std::to_string(pretraining ? pretraining->steps : 0)}};
  if (const Profile* const profile = cell.gpu.profile) {
    settings["products"] =
        describe(arithmetic_for(*profile, Operation::matrix_product, format_of(precision)));
    settings["convolutions"] =
        describe(arithmetic_for(*profile, Operation::convolution, format_of(precision)));
  } else {
    settings.merge(cuda_settings());
  }
  return settings;
}

}  // namespace

CellTraining::CellTraining(TrainingPlan plan)
    : plan_(std::move(plan)),
      device_(plan_.cell.gpu, format_of(plan_.cell.effective_precision()), plan_.rounding_variant),
      trace_{.id = plan_.cell.name().id(),
             .settings = settings_of(plan_.cell),
             .environment = environment_of(plan_.cell.gpu)} {
  // For an op that draws from LibTorch's generators: a cell must not depend on the one before it.
  at::manual_seed(plan_.seed);
  try {
    trainer_.emplace([&](Random& random) { return make_task(plan_, random); },
                     TrainerOptions{.device = device_.device(),
                                    .precision = plan_.cell.effective_precision(),
                                    .scaler = plan_.cell.scaler,
                                    .seed = plan_.seed,
                                    .neutral_factor = neutral_factor(plan_.rounding_variant)});
    trace_.settings.merge(trainer_->settings());
    trace_.modules = trainer_->modules();
    trace_.measure = trainer_->measure();
  } catch (const std::exception& error) {
    trace_.error = message_of(error);
  }
}

std::vector<std::string> CellTraining::resume(const Checkpoint& checkpoint) {
  if (!trainer_) return {};
  if (checkpoint.trace.measure != trace_.measure) {
    throw InputError(fmt::format("{}: its measure is {}, but this cell's is {}", checkpoint.file,
                                 measure_name(checkpoint.trace), measure_name(trace_)));
  }
  std::vector<std::string> warnings = load_checkpoint(*trainer_, checkpoint);
  trace_.modules = checkpoint.trace.modules;
  trace_.steps = checkpoint.trace.steps;
  trace_.unemulated_ops = checkpoint.trace.unemulated_ops;
  return warnings;
}

bool CellTraining::has_ended() const { return amp_regress::has_ended(trace_); }

void CellTraining::train_to(int steps, OpTrace* ops) {
  if (ops != nullptr && ops->steps.empty()) ops->first_step = static_cast<int>(trace_.steps.size());
  try {
    while (trainer_ && !has_ended() && std::ssize(trace_.steps) < steps) {
      if (ops == nullptr) {
        trace_.steps.push_back(trainer_->step());
      } else {
        const OpObserver recording = record_ops(ops->steps.emplace_back());
        trace_.steps.push_back(trainer_->step());
      }
      plan_.on_step();
    }
  } catch (const std::exception& error) {
    trace_.error = message_of(error);
  }
}

std::optional<std::string> CellTraining::checkpoint() const {
  if (!trainer_ || trace_.error) return std::nullopt;
  return save_checkpoint(trainer_->state(), trace());
}

Trace CellTraining::trace() const {
  Trace trace = trace_;
  std::set<std::string> ops = device_.unemulated_ops();
  ops.insert(trace.unemulated_ops.begin(), trace.unemulated_ops.end());
  trace.unemulated_ops.assign(ops.begin(), ops.end());
  if (trainer_) trace.state_digest = digest_of(trainer_->state());
  return trace;
}

}  // namespace amp_regress
