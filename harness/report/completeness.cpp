#include "harness/report/completeness.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

namespace amp_regress {

std::vector<Problem> missing_shards(const std::vector<ShardRecord>& shards) {
  struct Plan {
    std::string selection;
    std::set<int> present;
  };
  std::map<std::pair<int, std::uint64_t>, Plan> plans;
  for (const ShardRecord& record : shards) {
    Plan& plan = plans[{record.shard.count, record.plan}];
    plan.selection = record.selection;
    plan.present.insert(record.shard.index);
  }

  std::vector<Problem> problems;
  for (const auto& [key, plan] : plans) {
    const int count = key.first;
    std::vector<std::string> missing;
    for (int index = 1; index <= count; ++index) {
      if (!plan.present.contains(index)) missing.push_back(fmt::format("{}/{}", index, count));
    }
    if (missing.empty()) continue;
    problems.push_back(
        {.kind = Problem::Kind::missing_shard,
         .message = fmt::format("missing shard{} {} of {}", missing.size() == 1 ? "" : "s",
                                fmt::join(missing, ", "), plan.selection)});
  }
  if (problems.size() > 1) {
    problems.back().message +=
        "\n  shards complete each other only if they have the same N and split the same cells, so "
        "they need the same selection, GPUs and version of the scenarios";
  }
  return problems;
}

std::vector<Problem> missing_devices(const RunReport& report) {
  std::set<std::string> present;
  for (const Verdict& cell : report.cells) {
    // A cell from `run` has no expectation, and proves nothing of its device.
    if (cell.status == Status::fail || (cell.status == Status::pass && cell.expected))
      present.insert(cell.name.device);
  }
  std::vector<Problem> problems;
  for (const std::string& device : report.required_devices) {
    if (present.contains(device)) continue;
    problems.push_back(
        {.kind = Problem::Kind::missing_device,
         .message = fmt::format(
             "the required device {} sent no results; there are results from {}", device,
             present.empty() ? "none" : fmt::to_string(fmt::join(present, ", ")))});
  }
  return problems;
}

}  // namespace amp_regress
