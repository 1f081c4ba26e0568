#pragma once

#include <functional>

#include "harness/suite/job.h"

namespace amp_regress {

/// Does the job in this process. `on_step` is called after every training step.
JobResult run_job(const Job& job, const std::function<void()>& on_step);

}  // namespace amp_regress
