// Runs the scaler, the optimisers or EfficientNet, and saves the inputs and results for
// test_against_pytorch.py to repeat in Python.
#include <ATen/ATen.h>

#include <iostream>

#include "harness/io/files.h"
#include "harness/training/checkpoint.h"
#include "harness/training/trainer.h"
#include "models/efficientnet.h"

namespace amp_regress {
namespace {

State scaler_cases() {
  State cases;
  Random random(0);
  int number = 0;
  for (const auto& [options, overflow_rate] : std::vector<std::pair<GradScalerOptions, double>>{
           {{.growth_interval = 3}, 0.2},
           {{.init_scale = 1000, .growth_factor = 1.7, .backoff_factor = 0.3, .growth_interval = 2},
            0.2},
           {{.growth_interval = 1}, 0.03},
           {{.growth_interval = 4}, 0.3}}) {
    GradScaler scaler(at::kCPU, options);
    State record;
    for (const auto& [name, tensor] : scaler.state()) record["first." + name] = tensor.clone();
    const at::Tensor bad =
        at::where(random.bernoulli({300, 2}, 0.5) > 0, NAN, INFINITY).to(at::kFloat);
    record["gradients"] =
        at::where(random.bernoulli({300, 2}, overflow_rate / 2) > 0, bad, random.normal({300, 2}));
    record["unscaled"] = record["gradients"].clone();
    record["history"] = at::empty({300, 3});
    for (int step = 0; step < 300; ++step) {
      scaler.unscale_gradients({record["unscaled"][step]});
      record["history"][step][0] = scaler.found_overflow() ? 1 : 0;
      scaler.update();
      record["history"][step][1] = scaler.current_scale();
      record["history"][step][2] = scaler.state().at("_growth_tracker");
    }
    add_state(cases, std::to_string(number++), record);
  }
  return cases;
}

State optimizer_cases() {
  Random random(0);
  // Tiny gradients in some columns, so that the place of eps matters.
  State cases{{"start", random.normal({24})},
              {"gradients", random.normal({40, 24}) * at::logspace(-9, 1, 24)}};
  for (const auto& [name, options] : std::map<std::string, OptimizerOptions>{
           {"sgd", {.learning_rate = 0.1}},
           {"sgd_momentum", {.learning_rate = 0.1, .momentum = 0.9, .weight_decay = 0.01}},
           {"adam", {.algorithm = Algorithm::adam, .learning_rate = 0.01}},
           {"adam_decay",
            {.algorithm = Algorithm::adam,
             .beta1 = 0.8,
             .beta2 = 0.9,
             .eps = 1e-4,
             .weight_decay = 0.1}},
           {"adamw", {.algorithm = Algorithm::adamw, .learning_rate = 0.01, .weight_decay = 0.1}},
           {"radam", {.algorithm = Algorithm::radam, .learning_rate = 0.01}},
           {"radam_decay",
            {.algorithm = Algorithm::radam,
             .learning_rate = 0.01,
             .beta2 = 0.9,
             .weight_decay = 0.1}}}) {
    const at::Tensor parameter = cases["start"].clone().requires_grad_();
    Optimizer optimizer({{"weight", parameter}}, options);
    std::vector<at::Tensor> path;
    for (const at::Tensor& gradient : cases["gradients"].unbind()) {
      parameter.mutable_grad() = gradient.clone();
      optimizer.step();
      path.push_back(parameter.detach().clone());
    }
    cases[name] = at::stack(path);
  }
  return cases;
}

State efficientnet_case() {
  Random random(0);
  models::EfficientNetB0 network(1000, random);
  network.to(at::kDouble);
  State record{{"images", random.normal({3, 3, 64, 64}).to(at::kDouble)}};
  for (const auto& [name, tensor] : state_of(network))
    record["before." + name] = tensor.detach().clone();
  // Python cannot draw the same masks.
  for (const auto& module : network.modules(false)) {
    if (module->as<models::Dropout>() != nullptr) module->eval();
  }
  record["logits"] = network.forward(record["images"]);
  record["logits"].square().mean().backward();
  for (const auto& item : network.named_parameters())
    record["grad." + item.key()] = item.value().grad();
  network.eval();
  record["evaluation_logits"] = network.forward(record["images"]);
  return record;
}

}  // namespace
}  // namespace amp_regress

int main(int argc, char** argv) {
  using namespace amp_regress;
  const std::map<std::string, State (*)()> subjects{{"scaler", scaler_cases},
                                                    {"optimizers", optimizer_cases},
                                                    {"efficientnet", efficientnet_case}};
  if (argc != 3 || !subjects.contains(argv[1])) {
    std::cerr << "usage: record_cases scaler|optimizers|efficientnet FILE\n";
    return 2;
  }
  write_file(argv[2], save_checkpoint(subjects.at(argv[1])(), {}));
}
