#pragma once

#include <string>

#include "harness/report/run_report.h"

namespace amp_regress {

/// summary.md, in GitHub's Markdown, and within the 1 MiB that a job summary may take.
std::string markdown_text(const RunReport& report);

}  // namespace amp_regress
