#pragma once

#include <string>

#include "harness/report/run_report.h"

namespace amp_regress {

/// junit.xml: a suite per scenario and a case per cell. Each problem is a case with an error.
std::string junit_text(const RunReport& report);

}  // namespace amp_regress
