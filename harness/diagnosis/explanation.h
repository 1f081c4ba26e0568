// The answer of `explain`, and its two forms: a screen of text, and explain.json.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/diagnosis/findings.h"
#include "harness/trace/outcome.h"

namespace amp_regress {

enum class Cause : std::uint8_t {
  none,
  nonfinite_input,
  nonfinite_state,
  fails_in_fp32_too,
  result_too_large,
  running_sum_overflow,
  rounded_to_singularity,
  mask_overflow,
  gradients_too_large,
  scale_too_high,
  scale_too_low,
  scaled_twice,
  overflow_hidden,
  lost_precision,
  updates_rounded_away,
  changed_while_scaled,
  unscaled_twice,
  fp16_parameters,
  advanced_on_skipped_step,
  poisoned_buffers,
  scaler_state_lost,
  scaler_backing_off,
  scaler_misused,
  gradients_not_cleared,
  unknown,
};

std::string_view name_of(Cause cause);

/// A change that made the run healthy when it was tried.
struct Fix {
  /// "dynamic_scaler", "single_scaler", "fixed_scale", "remedy", "fp32_modules", "bf16", "fp16",
  /// "other_gpu" or "fp32".
  std::string kind;
  std::string change;   ///< In words.
  std::string pytorch;  ///< The lines that apply it.
  std::string remedy;   ///< Its name, for that kind.
  int verified_steps = 0;
  std::vector<std::string> modules;          ///< To keep in fp32.
  std::optional<double> multiply_add_share;  ///< Theirs, of the model's.
  std::vector<double> loss_scales;           ///< The fixed scales that were tried and worked.
};

struct Explanation {
  std::string id;
  std::string gpu;  ///< As the driver names it.
  bool emulated = true;
  Outcome outcome = Outcome::healthy;
  int steps = 0;
  std::optional<Fault> first_fault;
  Cause cause = Cause::none;
  std::string reason;  ///< The cause in a sentence or two, with its evidence.
  bool searched_for_fixes = false;
  std::vector<Fix> fixes;  ///< Cheapest first.
  std::vector<std::string> tried_in_vain;
  Headroom headroom;
  std::vector<std::string> unemulated_ops;
  double seconds_to_locate = 0;
  double seconds = 0;
};

std::string describe(const Explanation& explanation);

std::string explanation_json(const Explanation& explanation);

}  // namespace amp_regress
