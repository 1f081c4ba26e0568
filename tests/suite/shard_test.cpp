#include "harness/suite/shard.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "harness/suite/cells.h"

namespace amp_regress::test {
namespace {

const std::vector<Scenario> scenarios{
    {.name = "heavy", .cost = 4}, {.name = "light", .cost = 0.2}, {.name = "middle", .cost = 1}};

std::vector<Cell> every_cell() {
  std::vector<Cell> cells;
  for (const Scenario& scenario : scenarios) {
    for (const Profile& profile : profiles()) {
      std::ranges::move(cells_of(scenario, emulated_gpu(profile)), std::back_inserter(cells));
    }
  }
  return cells;
}

// The seconds of each run that SuiteRun would start for these cells.
std::map<std::string, double> runs_of(const std::vector<Cell>& cells) {
  std::map<std::string, double> runs;
  for (const Cell& cell : cells) {
    if (!skip_reason(cell).empty()) continue;
    for (const Cell& run : {representative_of(cell), representative_of(control_of(cell))}) {
      runs[run.name().id()] = run.scenario->cost * (is_dynamic(run.scaler) ? 1.5 : 1);
    }
  }
  return runs;
}

class Shards : public testing::TestWithParam<int> {};

TEST_P(Shards, AreEvenAndRepeatOnlyControls) {
  const std::vector<Cell> cells = every_cell();
  std::size_t total = 0;
  std::vector<double> costs;
  std::map<std::string, int> times_run;
  for (int index = 1; index <= GetParam(); ++index) {
    const ShardedCells part = shard_of(cells, {.index = index, .count = GetParam()});
    total += part.cells.size();
    double& cost = costs.emplace_back();
    for (const auto& [run, seconds] : runs_of(part.cells)) {
      cost += seconds;
      ++times_run[run];
    }
  }
  EXPECT_EQ(total, cells.size());
  for (const auto& [run, times] : times_run) {
    EXPECT_TRUE(times == 1 || run.ends_with("/fp32/none/off")) << run;
  }
  // The light cells come last and fill the gaps, to within one of them and its control.
  EXPECT_LE(std::ranges::max(costs) - std::ranges::min(costs), 0.5 + 1e-9);
}

INSTANTIATE_TEST_SUITE_P(Counts, Shards, testing::Values(1, 2, 3, 4, 7));

TEST(ShardPlan, DependsOnTheCellsButNotOnTheirOrder) {
  std::vector<Cell> cells = every_cell();
  const auto plan = [&](int index) { return shard_of(cells, {.index = index, .count = 4}).plan; };
  const auto first = plan(1);
  std::ranges::reverse(cells);
  EXPECT_EQ(plan(3), first);
  cells.pop_back();
  EXPECT_NE(plan(1), first);
}

}  // namespace
}  // namespace amp_regress::test
