#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/trace/verdict.h"

namespace amp_regress {

/// What one call of the program found.
struct RunReport {
  Properties environment;
  std::vector<Verdict> cells;
  std::map<std::string, std::string> sources;  ///< Each scenario's public report.
  std::optional<std::uint64_t> seed;           ///< If set, outcomes alone were judged.
  bool interrupted = false;
  double seconds = 0;
};

}  // namespace amp_regress
