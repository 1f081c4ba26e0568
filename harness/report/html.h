#pragma once

#include <string>

#include "harness/report/run_report.h"

namespace amp_regress {

/// report.html: the files of page/, and the report as JSON for them to show.
std::string html_text(const RunReport& report);

}  // namespace amp_regress
