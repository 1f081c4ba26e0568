#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/findings/finding.h"
#include "harness/trace/trace.h"

namespace amp_regress {

/// A change that cured the run when it was tried.
struct Fix {
  /// "dynamic_scaler", "single_scaler", "fixed_scale", "remedy", "fp32_lines", "fp32_modules",
  /// "bf16_modules", "bf16", "fp16", "other_gpu" or "fp32".
  std::string kind;
  std::string change;   ///< In words.
  std::string patch;    ///< A unified diff of the user's files, which the rerun ran.
  std::string command;  ///< The one that the rerun ran, if it is not the user's.
  std::string pytorch;  ///< Lines that apply it, or that have to be run besides the patch.
  std::string file;     ///< Where the change goes, if that is known.
  int line = 0;
  std::string remedy;           ///< Its name, for that kind.
  bool is_intercepted = false;  ///< No text was run: the rerun changed the loop's calls.
  int verified_steps = 0;
  bool is_training = true;  ///< Else those steps are forward passes.
  std::string result;  ///< What the rerun measured, to follow a colon; empty if it was not watched.
  std::optional<double> error_before;  ///< Of the gradients, or else of the outputs.
  std::optional<double> error_after;
  std::vector<StepRecord> steps;  ///< Of the rerun, for the page's curves.
  std::vector<Finding> remaining;
  std::vector<std::string> modules;          ///< To keep in fp32, or in bf16.
  std::optional<double> multiply_add_share;  ///< Of the model's, those that it widens.
  std::vector<double> loss_scales;           ///< The fixed scales that were tried and worked.
};

/// Over how many steps it was tried, what was measured, and what remains.
std::string evidence_for(const Fix& fix);

/// The change, its text, what was measured and what remains. `lead` stands ahead of the first line.
std::string describe(const Fix& fix, const std::string& lead);

}  // namespace amp_regress
