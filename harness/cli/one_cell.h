// What `run` and `explain` share.
#pragma once

#include "harness/cli/options.h"
#include "harness/suite/job.h"
#include "harness/suite/scenario.h"

namespace amp_regress {

/// Throws InputError for a cell that does not exist, is skipped, or is at odds with the options.
Cell named_cell(const Options& options);

Job job_from(const Options& options, const Cell& cell);

}  // namespace amp_regress
