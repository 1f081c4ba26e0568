#include "harness/report/wording.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "harness/io/names.h"

namespace amp_regress {

CellState state_of(const Verdict& cell) {
  if (cell.status == Status::skip) return CellState::skipped;
  const bool is_healthy = cell.outcome == Outcome::healthy;
  if (cell.status == Status::fail) {
    const bool should_fail = cell.expected && cell.expected != Outcome::healthy;
    return should_fail && is_healthy ? CellState::no_longer_reproduces : CellState::regression;
  }
  if (is_healthy) return CellState::healthy;
  return cell.expected ? CellState::reproduced : CellState::not_judged;
}

const StateWords& words_for(CellState state) {
  return state_words.at(static_cast<std::size_t>(state));
}

std::string_view label_of(CellChange::Kind kind) {
  return std::array{"newly failing", "passing again", "another result",
                    "no longer run", "newly run",     "same result, other numbers"}
      .at(static_cast<std::size_t>(kind));
}

std::vector<DeviceColumn> devices_of(const RunReport& report) {
  std::vector<DeviceColumn> devices;
  std::set<std::string> seen;
  const auto add = [&](const std::string& name, bool emulated) {
    if (seen.insert(name).second) devices.push_back({.name = name, .emulated = emulated});
  };
  for (const Verdict& cell : report.cells) add(cell.name.device, cell.emulated);
  for (const std::string& name : report.required_devices) add(name, name.starts_with("emu_"));
  std::ranges::stable_sort(devices, {}, &DeviceColumn::emulated);
  return devices;
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string counts_text(const RunReport& report) {
  const auto with = [&](Status status) {
    return std::ranges::count(report.cells, status, &Verdict::status);
  };
  const auto ran = [&](bool emulated) {
    return std::ranges::count_if(report.cells, [&](const Verdict& cell) {
      return cell.status != Status::skip && cell.emulated == emulated;
    });
  };
  return fmt::format("{} passed, {} failed, {} skipped in {:.0f} s; {} real, {} emulated",
                     with(Status::pass), with(Status::fail), with(Status::skip), report.seconds,
                     ran(false), ran(true));
}

std::string versions_text(const RunReport& report) {
  const auto version = [&](const std::string& key) {
    return report.environment.contains(key) ? report.environment.at(key) : "none";
  };
  return fmt::format("LibTorch {}, cuDNN {}, driver {}", version("libtorch"), version("cudnn"),
                     version("driver"));
}

std::string judging_text(const RunReport& report) {
  if (report.seed) {
    return fmt::format("seed {}: outcomes alone were judged, not goldens or resuming",
                       *report.seed);
  }
  const auto with = [&](Match match) {
    return std::ranges::count_if(report.cells,
                                 [&](const Verdict& cell) { return cell.golden == match; });
  };
  return fmt::format("goldens: {} exact, {} within tolerance, {} mismatched, {} missing",
                     with(Match::exact), with(Match::within_tolerance), with(Match::mismatch),
                     with(Match::missing));
}

std::string shard_text(const RunReport& report) {
  if (report.shards.size() != 1 || report.merged) return "";
  const ShardRecord& own = report.shards[0];
  return fmt::format("shard {}/{} of {}", own.shard.index, own.shard.count, own.selection);
}

std::string rerun_text(const Verdict& cell) {
  std::vector<std::string> parts;
  if (cell.reproducible) {
    parts.emplace_back(*cell.reproducible ? "reproducible: it failed again when rerun"
                                          : "flaky: it passed when rerun");
  }
  if (!cell.host.empty()) parts.push_back("host " + cell.host);
  if (!cell.gpu_uuid.empty()) parts.push_back("card " + cell.gpu_uuid);
  return fmt::to_string(fmt::join(parts, "; "));
}

std::string failure_text(const Verdict& cell) {
  std::string text;
  const auto add = [&](const std::string& lines) {
    if (lines.empty()) return;
    for (const std::string& line : split(lines, '\n')) text += "  " + line + '\n';
  };
  std::ranges::for_each(cell.reasons, add);
  add(rerun_text(cell));
  for (const NextCommand& next : cell.next_commands) add(next.purpose + ":  " + next.command);
  return text;
}

std::string unemulated_ops_text(const std::vector<std::string>& ops) {
  if (ops.empty()) return "";
  return fmt::format("NOT EMULATED, so not computed as on the GPU: {}", fmt::join(ops, ", "));
}

std::vector<std::string> remarks_on(const RunReport& report, const Verdict& cell) {
  std::vector<std::string> remarks = cell.notes;
  const auto summary = summary_of(report, cell);
  if (summary && !summary->unemulated_ops.empty()) {
    remarks.push_back(unemulated_ops_text(summary->unemulated_ops));
  }
  return remarks;
}

std::string changes_text(const BaselineChanges& changes, std::size_t most) {
  std::string text;
  if (!changes.environment.empty()) {
    text += fmt::format("  environment: {}\n", fmt::join(changes.environment, "; "));
  }
  if (changes.cells.empty()) return text + "  no cell changed\n";
  std::map<CellChange::Kind, std::vector<const CellChange*>> kinds;
  for (const CellChange& change : changes.cells) kinds[change.kind].push_back(&change);
  for (const auto& [kind, cells] : kinds) {
    text += fmt::format("  {}: {}\n", label_of(kind), counted(cells.size(), "cell"));
    for (std::size_t i = 0; i < std::min(most, cells.size()); ++i) {
      text += fmt::format("    {}  {}\n", cells[i]->id, cells[i]->detail);
    }
    if (cells.size() > most) text += fmt::format("    and {} more\n", cells.size() - most);
  }
  return text;
}

}  // namespace amp_regress
