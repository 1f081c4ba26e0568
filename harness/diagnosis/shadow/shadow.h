#pragma once

#include <memory>
#include <string>
#include <vector>

#include "harness/diagnosis/findings/finding.h"
#include "harness/diagnosis/findings/tape/readings.h"
#include "harness/diagnosis/observed/site_tracker.h"
#include "harness/diagnosis/shadow/measured.h"

namespace amp_regress {

/// On some steps, runs every op again in fp32 on its inputs' twins, and so measures what rounding
/// does to gradients, choices, outputs and frozen tensors. docs/explanation/diagnosis.md has the
/// idea. It changes no result. Tell it of ops under PlainOps.
class Shadow {
 public:
  Shadow(const SiteTracker& sites, Readings& readings);
  ~Shadow();
  Shadow(const Shadow&) = delete;
  Shadow& operator=(const Shadow&) = delete;

  void note_start(const ObservedOp& op, const OpCall& call);
  void note(const ObservedOp& op, const OpCall& call, double loss_scale);
  void note_module_call(const std::string& path, bool is_outermost);
  /// Call whenever the tensors of the state have been named anew.
  void note_names();
  /// What a forward pass has returned. Only an outermost one counts, in a run that does not train.
  [[nodiscard]] bool wants_outputs() const;
  void note_outputs(const std::vector<at::Tensor>& outputs);

  /// For the trace of a run: a view of the tensor's twin, or undefined where it has none.
  [[nodiscard]] at::Tensor twin_of(const at::Tensor& real) const;
  void follow_every_step();

  /// Call each time that the readings have been read, and ahead of all that follows.
  void settle();

  /// The next step gets a shadow, whatever the schedule.
  void include_next_step();

  void end_step();
  /// `count` steps have gone before it. It tests the lines of the other detectors' `patterns` too.
  void begin_step(int count, const std::vector<Finding>& patterns);

  /// `patterns`, with the effects that it has measured of them, and then its own.
  [[nodiscard]] std::vector<Finding> with_measurements(std::vector<Finding> patterns) const;
  [[nodiscard]] Measured measured() const;

 private:
  class Run;
  std::unique_ptr<Run> run_;
};

}  // namespace amp_regress
