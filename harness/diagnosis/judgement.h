// The one place that decides whether a run is OK, for a cell, a step function and a command.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/explanation.h"

namespace amp_regress {

enum class ExitStatus : std::uint8_t { healthy = 0, failed = 1, not_judged = 2, interrupted = 130 };

struct Judgement {
  ExitStatus status = ExitStatus::healthy;
  std::optional<Outcome> outcome;  ///< Empty where the training was not seen.
  std::string verdict;             ///< "the loss is not finite"
  std::string headline;            ///< The same, with what was run or why it was not judged.
};

Judgement judge(const Explanation& explanation);

/// Which of a command's processes and threads has the most to say. A tie goes to the first, so
/// list them as they ended: an error in one rank makes the others raise theirs later.
std::size_t most_telling(const std::vector<Explanation>& explanations);

}  // namespace amp_regress
