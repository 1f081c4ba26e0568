// Judges a step's forward and backward passes, where both runs began it with the same weights.
#pragma once

#include <cstdint>

#include "harness/compare/judge/paired_step.h"

namespace amp_regress {

/// How far apart two runs are as a step begins.
enum class StartOfStep : std::uint8_t {
  same,
  rounded,  ///< By one rounding, of the weights or of the inputs.
  drifted,  ///< By updates that came from rounded gradients.
};

struct PassesVerdict {
  std::optional<RunDifference> difference;
  /// B's gradients times this are A's. The update may yet divide it out.
  double factor = 1;
  /// What to report if it does not.
  std::optional<RunDifference> factor_difference;
  std::optional<std::string> harmless;  ///< A difference that training did not feel.
  /// The least difference that would have been noticed, in the outputs and in the gradients.
  double output_allowance = 0;
  double gradient_allowance = 0;
  bool has_lapses = false;
};

PassesVerdict judge_passes(const PairedStep& step, StartOfStep start);

/// Only of the passes that ran without gradients, in a step that trains.
std::optional<RunDifference> judge_evaluation(const PairedStep& step, StartOfStep start);

/// For an input or a draw.
RunDifference other_values_in(const PairedStep& step, const ProbePair& pair);

}  // namespace amp_regress
