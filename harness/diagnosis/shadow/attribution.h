// Shares one result's measured error among the op that made it and the lines behind its inputs.
#pragma once

#include <memory>
#include <vector>

#include "harness/diagnosis/shadow/blame.h"
#include "harness/diagnosis/shadow/meter.h"

namespace amp_regress {

struct Attribution {
  std::shared_ptr<const std::vector<Source>> sources;
  Source rest;         ///< Of the part of the storage that was not written.
  double written = 1;  ///< The share that was.
  const Gap* whole = nullptr;
  const Gap* own = nullptr;
  const Gap* from_one = nullptr;  ///< Of a ratio: its twin's distance from 1.
  int place = 0;
  bool adds = false;
  bool is_layer = false;
  bool is_residual = false;
  bool rounds_once = false;
  bool is_ratio = false;
};

/// Call it once the gaps are known. It also tells `places` what the op has shown of each line.
Blame blame_for(const Attribution& result, CodePlaces& places);

}  // namespace amp_regress
