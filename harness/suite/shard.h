// Splitting a selection between machines.
#pragma once

#include <cstdint>
#include <vector>

#include "harness/report/run_report.h"
#include "harness/suite/scenario.h"

namespace amp_regress {

struct ShardedCells {
  std::vector<Cell> cells;  ///< In the selection's order. There may be none.
  std::uint64_t plan = 0;   ///< See ShardRecord.
};

/// One of `shard.count` parts of about equal cost. Cells that share a run stay together, and a part
/// is charged for the controls that it needs. The split depends on the cells' names and their
/// scenarios' costs alone: not on their order, and not on the machine.
ShardedCells shard_of(const std::vector<Cell>& cells, Shard shard);

}  // namespace amp_regress
