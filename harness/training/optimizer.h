#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "harness/training/random.h"
#include "harness/training/state.h"

namespace amp_regress {

enum class Algorithm : std::uint8_t { sgd, adam, adamw, radam };

/// Named and meant as in torch.optim.
struct OptimizerOptions {
  Algorithm algorithm = Algorithm::sgd;
  double learning_rate = 1e-3;
  double momentum = 0;  ///< SGD only.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  /// As in torchao: a bf16 parameter is updated in fp32, and rounded up or down at random so that
  /// it is right on average.
  bool bf16_stochastic_round = false;
};

std::string describe(const OptimizerOptions& options);

/// Follows torch.optim. LibTorch's own optimisers lack RAdam, and their state has no names to
/// checkpoint it by.
class Optimizer {
 public:
  Optimizer(const State& parameters, const OptimizerOptions& options);

  void zero_grad();

  /// The gradients that backward has produced.
  [[nodiscard]] std::vector<at::Tensor> gradients() const;

  /// Returns whether any weight changed. Only stochastic rounding needs `random`.
  bool step(double learning_rate_factor = 1, Random* random = nullptr);

  [[nodiscard]] State state() const;

 private:
  struct Slot {
    std::string name;
    at::Tensor parameter;
    at::Tensor steps;
    at::Tensor first_moment;
    at::Tensor second_moment;
  };

  void update(Slot& slot, const at::Tensor& weight, double learning_rate) const;
  void adaptive_update(Slot& slot, const at::Tensor& weight, const at::Tensor& gradient,
                       double learning_rate) const;

  OptimizerOptions options_;
  std::vector<Slot> slots_;
};

}  // namespace amp_regress
