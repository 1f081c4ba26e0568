// From what a worker returned to a verdict.
#pragma once

#include <string>

#include "harness/suite/job.h"
#include "harness/suite/scenario.h"
#include "harness/trace/verdict.h"

namespace amp_regress {

Verdict skipped(const Cell& cell, const std::string& reason);

/// A verdict with the cell's name, trace, note and failure, and nothing judged yet.
Verdict unjudged(const Cell& cell, const JobResult& result);

/// The control's trace. Null if it broke down, and so is nothing to measure against.
const Trace* sound_control(const JobResult& control);

/// With its outcome and its resumed run judged, and not yet its golden.
Verdict judged(const Cell& cell, const JobResult& result, const JobResult& control);

}  // namespace amp_regress
