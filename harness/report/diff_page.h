#pragma once

#include "harness/compare/run_diff.h"
#include "harness/report/run_page.h"

namespace amp_regress {

RunPage page_of(const RunDiff& diff);

}  // namespace amp_regress
