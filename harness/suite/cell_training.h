#pragma once

#include <functional>
#include <optional>

#include "harness/emulation/device_scope.h"
#include "harness/suite/scenario.h"
#include "harness/trace/checkpoint_file.h"
#include "harness/trace/op_trace.h"
#include "harness/training/trainer.h"

namespace amp_regress {

struct TrainingPlan {
  Cell cell;
  std::uint64_t seed = 0;
  std::optional<double> loss_scale;  ///< In place of the scenario's static scale.
  int rounding_variant = 0;
  std::function<void()> on_step = [] {};  ///< A sign of life.
  std::function<void(Task&)> edit_task;   ///< Has the last word on the scenario's task.
};

/// A cell in training: its device, its trainer, and its trace so far. An exception from the
/// scenario's code ends the trace with that error.
class CellTraining {
 public:
  explicit CellTraining(TrainingPlan plan);

  /// Continues from the checkpoint, trace included. Returns any warnings.
  std::vector<std::string> resume(const Checkpoint& checkpoint);

  /// Trains until the trace has `steps` steps, or has ended. `ops` gets each op, if it is given.
  void train_to(int steps, OpTrace* ops = nullptr);

  /// Whether an error or a non-finite loss has ended the run.
  [[nodiscard]] bool has_ended() const;

  /// Empty after an error, which may have left a step half done.
  [[nodiscard]] std::optional<std::string> checkpoint() const;

  [[nodiscard]] Trace trace() const;

  /// The trace less what is costly to work out: the state's digest, and the unemulated ops.
  [[nodiscard]] const Trace& steps_so_far() const { return trace_; }

  /// Null if the task could not be built.
  [[nodiscard]] const Trainer* trainer() const { return trainer_ ? &*trainer_ : nullptr; }

 private:
  TrainingPlan plan_;
  DeviceScope device_;
  std::optional<Trainer> trainer_;
  Trace trace_;
};

}  // namespace amp_regress
