// Measures the things that training and inference depend on, and enters them in the ledger.
#pragma once

#include <cstdint>

#include "harness/diagnosis/shadow/ledger.h"
#include "harness/diagnosis/shadow/meter.h"
#include "harness/diagnosis/shadow/wide_op.h"

namespace amp_regress {

class Gauges {
 public:
  Gauges(Ledger& ledger, Twins& twins, Meter& meter)
      : ledger_(ledger), twins_(twins), meter_(meter) {}

  void measure_gradient(const at::Tensor& gradient, int module, double loss_scale);
  void measure_other_gradient(const at::Tensor& gradient, double loss_scale);
  void measure_changed_gradient(const at::Tensor& gradient);
  void measure_output(const at::Tensor& output, int number);
  /// For what the code after a model takes out of 16 bits, such as a forecast in its own units.
  void measure_level(const at::Tensor& result, int place);

  /// For an op outside any model, in inference or in an evaluation.
  void measure_result(const at::Tensor& result, std::vector<Source> inputs, int place, Stage stage);
  void forget_results();
  /// For a difference of two evaluations, such as a policy's and its reference's.
  void measure_margin(const at::Tensor& side, const at::Tensor& difference, int place);
  /// For an op that may turn out to set two evaluations of one thing against each other.
  void measure_ratio(const at::Tensor& ratio, int place, const CodePlaces& places);
  /// Counts the values that are nearer to another integer than their twins are.
  void measure_integers(const at::Tensor& values, int place, bool are_positions = false);
  /// Counts the values that rounding has taken past the largest `type`, as 255.9 to 256.
  void measure_wraps(const at::Tensor& values, at::ScalarType type, const CodePlaces& places);
  /// For a cast of a model's input. A year or a latitude tells examples apart by its last digits.
  void measure_features(const at::Tensor& cast, int place, bool is_assumed = false);

  /// For a frozen tensor that has been written again, and held `at_first` when the step began.
  void measure_drift(const at::Tensor& tensor, const at::Tensor& at_first);

  /// For a square root in an update, by which an optimiser such as Adam divides.
  void measure_step_sizes(const WideOp& op);

  /// Counts the picks of a ranking that fp32 would not make.
  void measure_choices(WideOp& op, int place, bool is_in_module);

  /// For each forward op: training depends on the picks that reach one which is differentiated.
  void note_use(const WideOp& op, const ObservedOp& observed);

  /// Counts the signs, comparisons or ReLU masks that fp32 would have had otherwise.
  void measure_decisions(WideOp& op, int place);

  void end_step() { picks_.clear(); }

 private:
  /// The real tensor's gap from the twin, and then each other version's.
  struct Gaps {
    std::array<const Gap*, version_count> of_version{};
    std::shared_ptr<const Blame> blame;
  };
  using Compare = std::function<const Gap*(const at::Tensor& values, const at::Tensor& exact)>;

  Gaps gaps_of(const at::Tensor& real, const Compare& compare);
  Gaps gaps_of(const at::Tensor& real, Masks masks);
  void measure_variation(const at::Tensor& output, int number, double most_error);
  /// Inside a callback of the meter.
  Deviation& enter(Subject subject, int number, const Gaps& gaps, double weight);
  static Deviation& add(Deviation& deviation, const Gaps& gaps, double weight);

  Ledger& ledger_;
  Twins& twins_;
  Meter& meter_;
  bool has_results_ = false;
  ByMemory<std::vector<int>> picks_;  ///< The places of the rankings that a tensor depends on.
};

}  // namespace amp_regress
