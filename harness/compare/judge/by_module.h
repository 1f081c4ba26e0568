#pragma once

#include <vector>

#include "harness/compare/judge/paired_step.h"

namespace amp_regress {

/// In the order of A's forward pass. Empty if no output or gradient of the step differs.
std::vector<ModuleDistance> distances_by_module(const PairedStep& step);

}  // namespace amp_regress
