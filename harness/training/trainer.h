#pragma once

#include <functional>
#include <string>

#include "harness/trace/cell_name.h"
#include "harness/trace/trace.h"
#include "harness/training/gradient_record.h"
#include "harness/training/task.h"

namespace amp_regress {

struct TrainerOptions {
  at::Device device = at::kCPU;
  Precision precision = Precision::fp32;
  Scaler scaler = Scaler::off;
  std::uint64_t seed = 0;
  /// The loss is multiplied by this and the gradients are divided by it. That changes nothing but
  /// rounding, and which side of the limit a marginal overflow falls on.
  double neutral_factor = 1;
  bool record_gradients = true;
};

/// The one training loop, for real and emulated devices alike.
class Trainer {
 public:
  /// `make_task` draws the weights and data from the trainer's generator, and may keep a
  /// reference to it.
  Trainer(const std::function<Task(Random&)>& make_task, const TrainerOptions& options);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  StepRecord step();

  /// Everything that later steps depend on. After copying into it, call `adopt_state`.
  [[nodiscard]] State state() const;
  void adopt_state();

  [[nodiscard]] const std::vector<std::string>& modules() const { return recorder_.modules(); }
  [[nodiscard]] const torch::nn::Module& model() const { return *task_.model; }

  /// The name of the task's own measure; empty if it has none.
  [[nodiscard]] std::string measure() const { return task_.measure ? task_.measure->name : ""; }

  /// The scale of the next step.
  [[nodiscard]] double loss_scale() const { return scaling_.current_scale(); }

  /// What a golden records of the task.
  [[nodiscard]] Properties settings() const;

 private:
  friend class Step;

  double accumulate_gradients(Step& step);
  void update_average();

  TrainerOptions options_;
  Random random_;
  Task task_;
  State parameters_;
  Optimizer optimizer_;
  LossScaling scaling_;
  GradientRecorder recorder_;
  State average_;
  at::Tensor random_state_;
  at::Tensor data_position_;
  at::Tensor schedule_position_;
};

/// A module's parameters and buffers, named as in Python's state_dict().
State state_of(const torch::nn::Module& module);

}  // namespace amp_regress
