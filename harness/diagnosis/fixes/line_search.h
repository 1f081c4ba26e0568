// Builds a patch line by line: each rerun shows what is left, and the next edit goes there.
#pragma once

#include <functional>
#include <optional>

#include "harness/diagnosis/reruns/trials.h"

namespace amp_regress {

struct LineSearchOptions {
  Cause cause = Cause::none;
  int most_runs = 0;
  bool in_library = false;
  std::function<void(const Settings&)> on_failure = [](const Settings&) {};
};

/// The settings with the patch that cures the loop and leaves the fewest findings, if any cures it.
/// `first` has the `problem` and the `site` to begin with.
std::optional<Settings> patch_that_cures(const Wish& first, const LineSearchOptions& options,
                                         Trials& trials);

/// The same from `start`, which has been run: it adds edits for the findings that `start` leaves,
/// or for a dtype that no longer matches.
std::optional<Settings> completed(const Settings& start, const LineSearchOptions& options,
                                  Trials& trials);

Wish wish_to_mend(const Fault& fault);
Wish wish_to_mend(const Finding& finding);

}  // namespace amp_regress
