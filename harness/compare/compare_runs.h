#pragma once

#include <cstdint>
#include <string>

#include "harness/compare/run_diff.h"
#include "harness/compare/run_file.h"

namespace amp_regress {

struct NamedRun {
  std::string name;
  const StoredRun& run;
};

enum class Pairing : std::uint8_t {
  runs,
  golden,  ///< A is one, and B has to take the same steps.
  calls,   ///< Of two functions, which have to return the same tensors. Each is one step.
};

/// Where two runs part, and whether rounding explains it. Throws InputError if one has no step.
RunDiff compare_runs(const NamedRun& a, const NamedRun& b, Pairing pairing = Pairing::runs);

}  // namespace amp_regress
