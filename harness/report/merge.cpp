#include "harness/report/merge.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "harness/arithmetic/profile.h"
#include "harness/io/digest.h"
#include "harness/io/names.h"
#include "harness/report/completeness.h"
#include "harness/report/merge_inputs.h"
#include "harness/report/wording.h"
#include "harness/trace/comparison.h"

namespace amp_regress {
namespace {

using Kind = Problem::Kind;

// One folder's word on a cell.
struct Entry {
  MergePart* part = nullptr;
  const Verdict* cell = nullptr;
};

// Two entries agree if these are the same.
std::string result_text(const Entry& entry) {
  const Verdict& cell = *entry.cell;
  const auto summary = summary_of(entry.part->results.report, cell);
  return fmt::format("{}, {}, digest {}", name_of(cell.status),
                     cell.outcome ? name_of(*cell.outcome) : "no outcome",
                     summary ? to_hex(summary->digest) : "none");
}

std::string conflict_text(const Entry& a, const Entry& b) {
  const auto changes =
      changes_between(a.part->results.report.environment, b.part->results.report.environment);
  return fmt::format(
      "conflicting results: {} has {}; {} has {}{}{}", a.part->folder.string(), result_text(a),
      b.part->folder.string(), result_text(b),
      changes.empty() ? "" : "; the environments differ: ", fmt::join(changes, ", "));
}

// A failure is never hidden, and a finished run replaces an interrupted one.
int precedence_of(const Entry& entry) {
  if (was_cut_off(*entry.cell)) return 3;
  return entry.cell->status == Status::fail ? 0 : entry.cell->status == Status::pass ? 1 : 2;
}

// The order of a run's own cells, whatever the order of the folders.
auto place_of(const Verdict& cell) {
  const CellName& name = cell.name;
  const auto profile = std::ranges::find_if(profiles(), [&](const Profile& candidate) {
    return name.device.starts_with("emu_") &&
           std::string_view(name.device).substr(4) == candidate.name;
  });
  return std::tuple(std::string_view(name.scenario), cell.emulated, profile - profiles().begin(),
                    std::string_view(name.device), name.precision, name.guard != "none",
                    std::string_view(name.guard), name.scaler);
}

void merge_cells(std::vector<MergePart>& parts, Merged& merged) {
  std::map<std::string, std::vector<Entry>> cells;
  for (MergePart& part : parts) {
    for (const Verdict& cell : part.results.report.cells) {
      cells[cell.name.id()].push_back({.part = &part, .cell = &cell});
    }
  }
  RunReport& report = merged.report;
  std::vector<std::string> conflicts;
  std::size_t repeats = 0;
  for (auto& [id, entries] : cells) {
    std::ranges::stable_sort(entries, {}, precedence_of);
    const Entry& kept = entries.front();
    Verdict& cell = report.cells.emplace_back(*kept.cell);
    load_traces(*kept.part, cell);
    const auto summary = summary_of(kept.part->results.report, *kept.cell);
    if (summary && !cell.trace) report.stored_summaries[id] = *summary;

    std::erase_if(entries, [](const Entry& entry) { return was_cut_off(*entry.cell); });
    if (entries.size() < 2) continue;
    const auto other = std::ranges::find_if(
        entries, [&](const Entry& entry) { return result_text(entry) != result_text(entries[0]); });
    if (other == entries.end()) {
      ++repeats;
      continue;
    }
    cell.fail(conflict_text(entries[0], *other));
    conflicts.push_back(id);
  }
  std::ranges::sort(report.cells, {}, place_of);
  if (repeats > 0) {
    merged.warnings.push_back(counted(repeats, "cell") +
                              " came more than once with the same result, counted once");
  }
  if (!conflicts.empty()) {
    report.problems.push_back(
        {.kind = Kind::conflict,
         .message = fmt::format("conflicting results for {}, such as {}",
                                counted(conflicts.size(), "cell"), conflicts[0])});
  }
}

// Each key gets all of its values, as in "2.10.0, 2.11.0".
Properties merged_environment(const std::vector<MergePart>& parts) {
  std::map<std::string, std::set<std::string>> values;
  for (const MergePart& part : parts) {
    for (const auto& [key, value] : part.results.report.environment) {
      const bool is_list = part.results.report.merged;
      for (const std::string& item : is_list ? split(value, ',') : std::vector{value}) {
        values[key].insert(item.substr(item.starts_with(' ') ? 1 : 0));
      }
    }
  }
  Properties environment;
  for (const auto& [key, all] : values) environment[key] = fmt::to_string(fmt::join(all, ", "));
  return environment;
}

void merge_seeds(const std::vector<MergePart>& parts, RunReport& report) {
  std::map<std::optional<std::uint64_t>, std::string> seeds;
  for (const MergePart& part : parts) seeds.emplace(part.results.report.seed, part.folder.string());
  report.seed = seeds.rbegin()->first;
  if (seeds.size() == 1) return;
  std::vector<std::string> examples;
  examples.reserve(seeds.size());
  for (const auto& [seed, folder] : seeds) {
    examples.push_back(seed ? fmt::format("{} has --seed {}", folder, *seed)
                            : fmt::format("{} has no --seed", folder));
  }
  report.problems.push_back(
      {.kind = Kind::mixed_seeds,
       .message = fmt::format("the seeds differ: {}", fmt::join(examples, ", "))});
}

// An interruption is made good once other folders hold every cell that it cut off.
void merge_interruptions(const std::vector<MergePart>& parts, RunReport& report) {
  std::set<std::string> unfinished;
  for (const Verdict& cell : report.cells) {
    if (was_cut_off(cell)) unfinished.insert(cell.name.id());
  }
  for (const MergePart& part : parts) {
    const std::vector<Verdict>& cells = part.results.report.cells;
    const auto left = std::ranges::count_if(
        cells, [&](const Verdict& cell) { return unfinished.contains(cell.name.id()); });
    const bool is_made_good = left == 0 && std::ranges::any_of(cells, was_cut_off);
    if (!part.results.report.interrupted || is_made_good) continue;
    report.interrupted = true;
    report.problems.push_back(
        {.kind = Kind::interrupted,
         .message = fmt::format("{} was interrupted{}", part.folder.string(),
                                left == 0 ? "" : ", with " + counted(left, "cell") + " to go")});
  }
}

void merge_headers(const std::vector<MergePart>& parts, RunReport& report) {
  std::map<std::tuple<std::uint64_t, int, int>, ShardRecord> shards;
  std::set<std::string> required(report.required_devices.begin(), report.required_devices.end());
  for (const MergePart& part : parts) {
    const RunReport& own = part.results.report;
    report.sources.insert(own.sources.begin(), own.sources.end());
    report.seconds = std::max(report.seconds, own.seconds);
    report.finished = std::max(report.finished, own.finished);
    required.insert(own.required_devices.begin(), own.required_devices.end());
    for (const ShardRecord& record : own.shards) {
      shards[{record.plan, record.shard.count, record.shard.index}] = record;
    }
    // An earlier merge's other problems are looked for again, since these folders may mend them.
    std::ranges::copy_if(own.problems, std::back_inserter(report.problems),
                         [](const Problem& problem) { return problem.kind <= Kind::conflict; });
  }
  for (const auto& [key, record] : shards) report.shards.push_back(record);
  report.required_devices.assign(required.begin(), required.end());
  report.environment = merged_environment(parts);
}

}  // namespace

Merged merge_folders(const MergeRequest& request) {
  Merged merged{.report = {.required_devices = request.required_devices}};
  RunReport& report = merged.report;
  std::vector<MergePart> parts = read_parts(request, merged);
  // A run's folder that is only being redrawn stays a run's.
  report.merged = !parts[0].is_output || parts[0].results.report.merged;
  merge_headers(parts, report);
  merge_seeds(parts, report);
  merge_cells(parts, merged);
  for (const MergePart& part : parts) report_lost_traces(part, merged);
  merge_interruptions(parts, report);
  std::ranges::move(missing_shards(report.shards), std::back_inserter(report.problems));
  std::ranges::move(missing_devices(report), std::back_inserter(report.problems));
  return merged;
}

}  // namespace amp_regress
