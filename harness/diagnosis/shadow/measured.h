// How far a run is from its shadow in fp32. Summaries only: none of these holds a tensor.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/observed/fault.h"

namespace amp_regress {

struct ModuleError {
  std::string module;
  double gradient_error = 0;
};

struct ModuleOutput {
  std::string module;
  double error = 0;  ///< Of the last value that its own code computes.
};

/// Errors are relative, in the L2 norm, over all the steps that had a shadow.
struct Measured {
  std::optional<double> gradient_error;  ///< Empty without a gradient that depends on a rounding.
  std::optional<double> output_error;    ///< Only where there is no gradient_error.
  std::string format;                    ///< The coarsest that was rounded to, such as "bf16".
  bool is_ordinary = true;               ///< For that format.
  std::vector<ModuleError> modules;      ///< Worst first.
  std::vector<ModuleOutput> outputs;     ///< In the order of the forward pass.
  std::vector<std::string> gaps;         ///< What the errors leave out, for `not_checked`.
  /// The op that made most of a large error in the gradients. It is the place of a run that has
  /// diverged, also where the error is too small or too rare for a finding.
  std::optional<Fault> worst_rounding;
};

/// One sentence; empty if nothing was measured.
std::string summarize(const Measured& measured);

/// The same, and a row for each of the worst modules.
std::string describe(const Measured& measured);

}  // namespace amp_regress
