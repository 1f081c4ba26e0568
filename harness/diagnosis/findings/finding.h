// Finite damage that is visible at one op.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/diagnosis/causes/cause.h"
#include "harness/diagnosis/observed/fault.h"

namespace amp_regress {

/// In order of rank: the earlier a kind, the more surely it spoils a run.
enum class FindingKind : std::uint8_t {
  lost_gradients,
  lost_updates,
  flushed_values,
  clipped_values,
  merged_values,
  disagreement,
  cancellation,
  long_sums,
  lost_constants,
  rounding_error,  ///< Measured, and of none of the other kinds.
};

std::string_view name_of(FindingKind kind);

enum class EffectOn : std::uint8_t { gradients, state, choices, outputs };

std::string_view name_of(EffectOn on);

/// What an op's own result is, in that phase.
EffectOn made_in(Phase phase);

/// Errors are against fp32: relative in the L2 norm, or a share of choices. The shadow measures
/// them on what depends on the line. What it cannot follow is measured at the line itself.
struct Effect {
  EffectOn on = EffectOn::gradients;
  double error = 0;
  double without = 0;        ///< With the finding's lines exact.
  bool is_estimate = false;  ///< No step has tried them so.
  std::string subject;       ///< "the gradients"
  std::string cure = "with this line in fp32";
};

/// How much of what depends on a finding's line the shadow has yet to measure, and can.
enum class Reach : std::uint8_t {
  none,  ///< Its effect stands as it is.
  part,  ///< The shadow may measure a larger effect, but cannot clear the line.
  all,   ///< It is no finding unless the shadow sees some effect.
};

struct Finding {
  FindingKind kind = FindingKind::lost_updates;
  Cause cause = Cause::none;
  Site site;        ///< Of the op that rounded, in the module and the step where it was first seen.
  double size = 0;  ///< The share of the quantity that is lost or wrong, up to 1.
  std::string text;                  ///< The size in plain words.
  std::vector<std::string> modules;  ///< All in which this line does the same, worst first.
  std::optional<Site> made_at;       ///< Of a running sum: the op that chose its format.
  std::optional<Fault> fault;        ///< The same, where it can be the place of a failed run.
  Effect effect;
  Reach reach = Reach::none;
};

/// The same for the same damage by the same line, in whichever module, run or process.
std::string identity_of(const Finding& finding);

/// A few lines: the place, the damage, and what usually cures it.
std::string describe(const Finding& finding);

/// The worst few, and how to allow one.
std::string describe(const std::vector<Finding>& findings);

/// "lost_updates train.py:88", for an AllowList.
std::string rule_that_allows(const Finding& finding);

/// What usually cures it, in a sentence.
std::string_view advice_on(const Finding& finding);

/// "97%", or "0.4%"
std::string percent(double share);

/// "the exponential"
std::string op_in_words(const Site& site);

/// "the exponential at train.py:88"
std::string op_and_line(const Site& site);

}  // namespace amp_regress
