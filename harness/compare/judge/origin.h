// Goes back from a tensor that differs to the op where that began.
#pragma once

#include "harness/compare/judge/paired_step.h"

namespace amp_regress {

/// In each run, the earliest probe behind the tensor whose values the other run never had. The ops
/// of two correct ways to one result have no partners either, but they meet again, and the search
/// stops there. Null for a run that has none, or whose ops were not stored.
struct OpOrigin {
  const Probe* a = nullptr;
  const Probe* b = nullptr;
  bool is_in_a = false;  ///< A's tells more than B's.

  [[nodiscard]] const Probe* probe() const { return is_in_a ? a : b; }
};

/// `pair` is `error` apart, and the tensors ahead of it typically `noise`. B's gradients are
/// multiplied by `factor`.
OpOrigin origin_of(const PairedStep& step, const ProbePair& pair, double error, double noise,
                   double factor = 1);

/// The first op whose epsilon, slope or approximation differs, in a module that has the same ops in
/// both runs. That is no rounding, even where it moves the results by less than fp32's does.
std::optional<RunDifference> other_formula(const PairedStep& step);

/// A parameter's gradient that one run multiplies by a constant, with a backward op which the other
/// lacks in that module. Other ReLU masks may hide that in the gradient's distance, but they hardly
/// change a length. B's gradients are multiplied by `factor`.
std::optional<RunDifference> other_gain_in_backward(const PairedStep& step, double factor);

/// Across micro-batches the order of rows is not compared, so a shift only shows in a later module.
/// This tells whether an op of just one run has reordered this output, and not the one `before`.
bool only_moves_rows(const PairedStep& step, const ProbePair& before, const ProbePair& pair);

/// Gives `difference` the origin's places, or else those of the last ops behind `pair`.
void place_at_origin(RunDifference& difference, const PairedStep& step, const ProbePair& pair,
                     const OpOrigin& origin);

}  // namespace amp_regress
