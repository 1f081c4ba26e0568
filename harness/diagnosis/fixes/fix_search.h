#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/causes/diagnose.h"
#include "harness/diagnosis/fixes/fix.h"

namespace amp_regress {

struct FixesTried {
  std::vector<Fix> fixes;       ///< Cheapest first.
  std::optional<Fix> upstream;  ///< Its patch is to the library that holds the fault.
  std::vector<std::string> in_vain;
  bool stopped_early = false;  ///< At the first whole cure, because the trials are costly.
};

using OnFix = std::function<void(const Fix&)>;

/// Tries each change that could bear on the cause, and tells of each fix once it is verified.
FixesTried search_for_fixes(const Evidence& evidence, const Diagnosis& diagnosis, Trials& trials,
                            const OnFix& on_fix);

}  // namespace amp_regress
