// Changes to the user's own text. The core asks for them, runs and judges them, and the loop, which
// can read its source, writes them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/causes/cause.h"
#include "harness/diagnosis/observed/fault.h"

namespace amp_regress {

/// What a patch should bring about.
struct Wish {
  std::string kind;    ///< That of the `Fix`.
  std::string remedy;  ///< For that kind: its name, or that of the cause where it has none.
  Cause cause = Cause::none;
  int base = 0;         ///< The patch to add to; 0 stands for the text as it is.
  std::string problem;  ///< The kind of the fault or finding at `site`, or "error".
  Site site;
  SourceLine made_at;                ///< Of a running sum: the line that chose its format.
  bool in_library = false;           ///< The edit goes to the site's own file, and not its caller.
  std::vector<std::string> modules;  ///< To keep in fp32. A `*` stands for any text.
  std::optional<double> loss_scale;
};

/// All its lines are numbered as in the unchanged files, also while it runs.
struct Patch {
  int id = 0;           ///< For `Settings::patch`. The same text always has the same one.
  std::string change;   ///< In words, to follow "a patch to".
  std::string diff;     ///< For `git apply`; empty if no file changes.
  std::string command;  ///< Empty if it does not change.
  std::string setup;    ///< Lines to run once on a step function's `model`, which has no file.
  std::string file;     ///< Of the first change.
  int line = 0;
};

}  // namespace amp_regress
