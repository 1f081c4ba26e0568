// Whether all that should have reported has done so.
#pragma once

#include <vector>

#include "harness/report/run_report.h"

namespace amp_regress {

/// One problem for each plan of which `shards` holds only a part.
std::vector<Problem> missing_shards(const std::vector<ShardRecord>& shards);

/// One problem for each required device on which no cell ran.
std::vector<Problem> missing_devices(const RunReport& report);

}  // namespace amp_regress
