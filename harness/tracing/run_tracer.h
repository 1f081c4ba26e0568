#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "harness/compare/run_file.h"
#include "harness/diagnosis/watch/watch.h"

namespace amp_regress {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Takes what `diff` needs from a watched loop: sketches of the twins that the watch's shadow
/// computes, which it switches on for every step. It changes no result, and raises nothing into the
/// loop. The watch has to outlive it.
class RunTracer {
 public:
  explicit RunTracer(Watch& watch);
  ~RunTracer();
  RunTracer(const RunTracer&) = delete;
  RunTracer& operator=(const RunTracer&) = delete;

  /// As a step begins. A second call in one step replaces the first.
  void note_state(const NamedTensors& trained, const NamedTensors& frozen,
                  const NamedTensors& buffers);
  void note_fact(const std::string& name, double value);

  /// Ahead of an outermost module's forward pass.
  void note_inputs(const std::string& module, const NamedTensors& inputs, bool is_evaluation);
  /// After any module's, once the watch has left it.
  void note_outputs(const std::string& module, const NamedTensors& outputs);

  /// Around a backward pass. The losses carry the scale.
  void note_losses(const std::vector<at::Tensor>& losses, double loss_scale);
  void end_backward();
  /// For one that backward does not hand to a parameter.
  void note_gradient(const std::string& name, const at::Tensor& gradient);

  /// Ahead of an optimiser's step: each parameter's name, gradient and settings, and all its state
  /// by key. The gradients still carry `scale`.
  void note_update(const std::string& optimizer,
                   const std::vector<std::tuple<std::string, at::Tensor, std::string>>& parameters,
                   const NamedTensors& state, double scale);

  struct Ending {
    bool trains = false;
    bool is_skipped = false;
    double loss = 0;
    double gradient_norm = 0;
  };
  /// Returns the next bytes of the file.
  std::string end_step(const NamedTensors& trained, const Ending& ending);
  /// Likewise. The file is whole after these.
  std::string describe_run(RunFacts facts);

 private:
  class Run;
  std::unique_ptr<Run> run_;
};

}  // namespace amp_regress
