#include "harness/report/folder_diff.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "harness/compare/compare_runs.h"
#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/io/program_name.h"
#include "harness/report/output_folder.h"
#include "harness/trace/comparison.h"
#include "harness/trace/op_trace.h"

namespace amp_regress {
namespace {

namespace fs = std::filesystem;

struct StoredCell {
  CellName name;
  std::optional<std::uint64_t> digest;  ///< Empty for a cell that left no trace.
  bool has_op_trace = false;
  bool was_skipped = false;  ///< On purpose, and not by an interruption.
};

std::map<std::string, StoredCell> cells_of(const RunReport& report) {
  std::map<std::string, StoredCell> cells;
  for (const Verdict& cell : report.cells) {
    const auto summary = summary_of(report, cell);
    cells[cell.name.id()] = {.name = cell.name,
                             .digest = summary ? std::optional(summary->digest) : std::nullopt,
                             .has_op_trace = cell.has_op_trace,
                             .was_skipped = cell.status == Status::skip && !was_cut_off(cell)};
  }
  return cells;
}

OpTrace load_op_trace(const fs::path& folder, const StoredCell& cell) {
  const fs::path file = op_trace_file(folder, cell.name);
  return parse_op_trace(read_file(file), file.string());
}

struct CellDiff {
  std::vector<std::string> lines;  ///< Empty when the two agree.
  int step = 0;
  int steps = 0;  ///< That both have.
};

CellDiff differences(const fs::path& folder_a, const StoredCell& a, const fs::path& folder_b,
                     const StoredCell& b) {
  if (a.was_skipped && b.was_skipped) return {};
  if (!a.digest && !b.digest)
    return {{"neither has a trace, after a crash, a hang or an interruption"}};
  if (!a.digest || !b.digest) return {{fmt::format("only {} has a trace", a.digest ? "A" : "B")}};
  const Trace trace_a = read_cell_trace(folder_a, a.name, *a.digest);
  const Trace trace_b = read_cell_trace(folder_b, b.name, *b.digest);
  const auto steps = static_cast<int>(std::min(trace_a.steps.size(), trace_b.steps.size()));
  const auto difference = first_difference(trace_b, trace_a);
  if (!difference) return {.steps = steps};

  std::vector<std::string> lines{"in B, " + describe(*difference, "A")};
  const auto settings = changes_between(trace_a.settings, trace_b.settings);
  if (!settings.empty()) lines.push_back(fmt::format("settings: {}", fmt::join(settings, ", ")));
  if (a.has_op_trace && b.has_op_trace) {
    const auto op = first_differing_op(load_op_trace(folder_a, a), load_op_trace(folder_b, b));
    lines.push_back("first op: " + op.value_or("none differs in the steps that both recorded"));
  } else {
    lines.push_back(
        fmt::format("for the first op, record both again:  {} run {} --trace-ops --out DIR",
                    program_name(), a.name.id()));
  }
  return {lines, difference->step, steps};
}

RunDiff print_cells(std::ostream& out, const fs::path& a, const fs::path& b) {
  const RunReport results_a = read_results(a).report;
  const RunReport results_b = read_results(b).report;
  RunDiff diff{.a = {.name = a.string()},
               .b = {.name = b.string()},
               .changes = changes_between(results_a.environment, results_b.environment)};
  out << fmt::format(
      "A: {}\nB: {}\nenvironment: {}\n", a.string(), b.string(),
      diff.changes.empty() ? "the same" : fmt::to_string(fmt::join(diff.changes, ", ")));

  const auto cells_a = cells_of(results_a);
  const auto cells_b = cells_of(results_b);
  std::set<std::string> ids;
  for (const auto* cells : {&cells_a, &cells_b}) {
    for (const auto& [id, cell] : *cells) ids.insert(id);
  }
  for (const std::string& id : ids) {
    const bool in_a = cells_a.contains(id);
    const CellDiff cell = in_a && cells_b.contains(id)
                              ? differences(a, cells_a.at(id), b, cells_b.at(id))
                              : CellDiff{{fmt::format("only in {}", in_a ? "A" : "B")}};
    diff.compared_steps += cell.steps;
    if (cell.lines.empty()) continue;
    out << fmt::format("\nDIFFERS {}\n  {}\n", id, fmt::join(cell.lines, "\n  "));
    diff.notes.push_back(fmt::format("{}: {}", id, fmt::join(cell.lines, "; ")));
    if (std::exchange(diff.verdict, Relation::different) == Relation::different) continue;
    diff.first_difference = {.step = cell.step, .kind = "cell", .text = diff.notes.back()};
  }
  out << fmt::format("\n{} of {} cells differ\n", diff.notes.size(), ids.size());
  return diff;
}

// A check without --trace-ops leaves only explain.json, and is told what it lacks.
bool is_of_a_command(const fs::path& folder) {
  std::error_code ignored;
  if (fs::exists(folder / run_file_name, ignored)) return true;
  if (fs::exists(folder / "results.json", ignored) ||
      !fs::exists(folder / "explain.json", ignored)) {
    return false;
  }
  throw InputError(fmt::format("{} is missing; run that check again with --trace-ops",
                               (folder / run_file_name).string()));
}

}  // namespace

RunDiff print_folder_diff(std::ostream& out, const fs::path& a, const fs::path& b) {
  const std::array are_of_commands{is_of_a_command(a), is_of_a_command(b)};
  if (!are_of_commands[0] && !are_of_commands[1]) return print_cells(out, a, b);
  const StoredRun run_a = StoredRun::in_folder(a);
  const StoredRun run_b = StoredRun::in_folder(b);
  RunDiff diff = compare_runs({a.string(), run_a}, {b.string(), run_b});
  out << describe(diff);
  return diff;
}

}  // namespace amp_regress
