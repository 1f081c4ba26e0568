#include "harness/suite/shard.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "harness/io/digest.h"
#include "harness/suite/cells.h"

namespace amp_regress {
namespace {

// Whole numbers add up alike on every machine.
using Milliseconds = std::int64_t;

// The cells that share one run.
struct Group {
  std::vector<std::string> cells;
  std::map<std::string, Milliseconds> runs;  ///< Their own and their control's; none if skipped.
  Milliseconds cost = 0;                     ///< Of their own run.
  bool is_control = false;
};

struct Load {
  std::set<std::string> runs;
  Milliseconds cost = 0;

  [[nodiscard]] Milliseconds extra_for(const Group& group) const {
    Milliseconds extra = 0;
    for (const auto& [run, time] : group.runs) extra += runs.contains(run) ? 0 : time;
    return extra;
  }
};

Milliseconds cost_of(const Cell& cell) {
  // A dynamic scaler's cell runs its second half again, from a checkpoint.
  const double seconds = cell.scenario->cost * (is_dynamic(cell.scaler) ? 1.5 : 1);
  return std::max<Milliseconds>(1, std::llround(1000 * seconds));
}

// The costliest first, and controls last, since by then most have been paid for.
std::vector<Group> groups_of(const std::vector<Cell>& cells) {
  std::map<std::string, Group> by_run;
  for (const Cell& cell : cells) {
    const std::string run = representative_of(cell).name().id();
    Group& group = by_run[run];
    group.cells.push_back(cell.name().id());
    if (!skip_reason(cell).empty()) continue;
    const Cell control = representative_of(control_of(cell));
    group.runs[control.name().id()] = cost_of(control);
    group.runs[run] = group.cost = cost_of(cell);
    group.is_control = control.name().id() == run;
  }
  std::vector<Group> groups;
  groups.reserve(by_run.size());
  for (auto& [run, group] : by_run) groups.push_back(std::move(group));
  std::ranges::stable_sort(
      groups, {}, [](const Group& group) { return std::pair(group.is_control, -group.cost); });
  return groups;
}

// Each cell's shard. A group goes where it ends soonest, and a control where it runs anyway.
std::map<std::string, int> plan_for(const std::vector<Cell>& cells, int count) {
  std::vector<Load> loads(count);
  std::map<std::string, int> plan;
  for (const Group& group : groups_of(cells)) {
    const auto best = std::ranges::min_element(loads, {}, [&](const Load& load) {
      const Milliseconds extra = load.extra_for(group);
      return std::pair(group.is_control && extra > 0, load.cost + extra);
    });
    best->cost += best->extra_for(group);
    for (const auto& [run, time] : group.runs) best->runs.insert(run);
    for (const std::string& id : group.cells) plan[id] = static_cast<int>(best - loads.begin()) + 1;
  }
  return plan;
}

}  // namespace

ShardedCells shard_of(const std::vector<Cell>& cells, Shard shard) {
  const std::map<std::string, int> plan = plan_for(cells, shard.count);
  std::string text;
  for (const auto& [id, index] : plan) text += fmt::format("{} {}\n", id, index);
  ShardedCells part{.plan = digest_of(text)};
  std::ranges::copy_if(cells, std::back_inserter(part.cells),
                       [&](const Cell& cell) { return plan.at(cell.name().id()) == shard.index; });
  return part;
}

}  // namespace amp_regress
