#pragma once

#include "harness/report/run_report.h"

namespace amp_regress {

/// What changed from `baseline` to `report`. Neither needs its traces.
BaselineChanges changes_since(const RunReport& baseline, const RunReport& report);

}  // namespace amp_regress
