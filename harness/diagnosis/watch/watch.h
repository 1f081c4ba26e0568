#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/findings/finding.h"
#include "harness/diagnosis/findings/warm_up.h"
#include "harness/diagnosis/observed/allow_list.h"
#include "harness/diagnosis/observed/fault.h"
#include "harness/diagnosis/shadow/measured.h"
#include "harness/diagnosis/watch/headroom.h"
#include "harness/training/state.h"

namespace amp_regress {

struct WatchOptions {
  AllowList allow;
  bool names_models = false;  ///< Every module's path begins with the name of its model.
  std::optional<int> rank;    ///< In a job of several processes.
  bool defers_cpu = false;    ///< Treats the CPU's tensors as a GPU's, for tests of that way.
  /// A GPU's values are read once a step, and not after each op. A fault then has no `reference`,
  /// since its op's inputs are gone, and so a running sum passes for any other overflow.
  bool reads_once_a_step = false;
};

/// Looks at every op of this thread, on any device, from construction until `stop`. It changes no
/// result, and its memory does not grow with the steps. Make it inside any Emulation.
class Watch {
 public:
  explicit Watch(const WatchOptions& options = {});
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  /// Ends the watching; the findings stay.
  void stop();

  /// Around each module's forward pass. The path is as in named_modules().
  void enter_module(const std::string& path);
  void leave_module();

  /// After that: what the module has returned, by which a run that does not train is judged.
  [[nodiscard]] bool wants_outputs() const;
  void note_outputs(const std::vector<at::Tensor>& outputs);

  /// Names the tensors that outlive a step: "model.PATH" for a parameter or a buffer, and
  /// "optimizer.PATH.KEY" for its optimiser state. That ties an update to its module. It keeps none
  /// of them alive, and may be called again when there are more.
  void name_tensors(const State& state);

  /// Ends the step before. Steps are numbered from 0 until this is called.
  void begin_step(int step);

  /// What the loss is multiplied by from now on. A dynamic scaler's overflows at a scale above 1
  /// are not faults. Without this call, that is only known once the scaler has checked the
  /// gradients.
  void set_loss_scale(double scale, bool is_dynamic);

  /// Ahead of each optimiser's update. Updates that only a warm-up loses are then no finding, even
  /// in a run that ends before it does.
  void note_learning_rates(const std::vector<LearningRate>& rates);

  /// The first op that made a non-finite value that matters. Not a deliberate -inf mask, a value
  /// that a `where` discards, or a gradient overflow that a dynamic scaler skips.
  [[nodiscard]] std::optional<Fault> first_fault() const;

  /// Finite damage, worst first. The same line in several modules is one finding. Some steps are
  /// examined: the first, the second, the fifth, and every sixteenth.
  [[nodiscard]] std::vector<Finding> findings() const;

  /// Those that the allow list has set aside.
  [[nodiscard]] std::vector<Finding> allowed_findings() const;

  /// How far the run is from its shadow in fp32.
  [[nodiscard]] Measured measured() const;

  [[nodiscard]] Headroom headroom() const;

  /// What else was seen, for `explain`.
  class Observations;
  [[nodiscard]] Observations& observations() const { return *observations_; }

 private:
  std::unique_ptr<Observations> observations_;
};

}  // namespace amp_regress
