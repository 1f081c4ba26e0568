#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "harness/compare/judge/paired_step.h"

namespace amp_regress {

/// Collects what one run has and the other lacks, or has in another shape.
class Unpaired {
 public:
  void note(const PairedStep& step);
  [[nodiscard]] std::vector<std::string> lines() const;

 private:
  std::map<std::string, std::set<std::string>> names_;  ///< By what they are.
  bool is_thinned_ = false;
};

/// For a step in which no result could be paired, and so none can be called the same.
std::optional<RunDifference> nothing_in_common(const PairedStep& step, bool needs_all_outputs);

}  // namespace amp_regress
