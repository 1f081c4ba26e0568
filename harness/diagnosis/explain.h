#pragma once

#include <functional>
#include <optional>
#include <string>

#include "harness/diagnosis/causes/evidence.h"
#include "harness/diagnosis/explanation.h"
#include "harness/diagnosis/reruns/training_loop.h"

namespace amp_regress {

struct ExplainOptions {
  bool search_for_fixes = true;
  /// Called as each trial starts, with a few words on it.
  std::function<void(const std::string&)> on_progress = [](const std::string&) {};
  /// Called ahead of the long reruns: with the place, the cause, and then each fix.
  std::function<void(const Explanation&)> on_known = [](const Explanation&) {};
};

/// Where the loop's run went wrong, why, and which changes cure it. An exception from
/// `TrainingLoop::new_run` or from a callback passes through.
/// A loop that only `run_whole` can repeat comes with its first run `watched`.
Explanation explain(const TrainingLoop& loop, const ExplainOptions& options = {},
                    std::optional<Evidence> watched = {});

/// What one run shows by itself. It has no cause.
Explanation without_reruns(const TrainingLoop& loop, const Evidence& evidence);

}  // namespace amp_regress
