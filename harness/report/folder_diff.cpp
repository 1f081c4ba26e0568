#include "harness/report/folder_diff.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <set>

#include "harness/io/files.h"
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

// Empty when the two agree.
std::vector<std::string> differences(const fs::path& folder_a, const StoredCell& a,
                                     const fs::path& folder_b, const StoredCell& b) {
  if (a.was_skipped && b.was_skipped) return {};
  if (!a.digest && !b.digest)
    return {"neither has a trace, after a crash, a hang or an interruption"};
  if (!a.digest || !b.digest) return {fmt::format("only {} has a trace", a.digest ? "A" : "B")};
  const Trace trace_a = read_cell_trace(folder_a, a.name, *a.digest);
  const Trace trace_b = read_cell_trace(folder_b, b.name, *b.digest);
  const auto difference = first_difference(trace_b, trace_a);
  if (!difference) return {};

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
  return lines;
}

}  // namespace

bool print_folder_diff(std::ostream& out, const fs::path& a, const fs::path& b) {
  const RunReport results_a = read_results(a).report;
  const RunReport results_b = read_results(b).report;
  const auto changes = changes_between(results_a.environment, results_b.environment);
  out << fmt::format("A: {}\nB: {}\nenvironment: {}\n", a.string(), b.string(),
                     changes.empty() ? "the same" : fmt::to_string(fmt::join(changes, ", ")));

  const auto cells_a = cells_of(results_a);
  const auto cells_b = cells_of(results_b);
  std::set<std::string> ids;
  for (const auto* cells : {&cells_a, &cells_b}) {
    for (const auto& [id, cell] : *cells) ids.insert(id);
  }
  int differing = 0;
  for (const std::string& id : ids) {
    const bool in_a = cells_a.contains(id);
    const std::vector<std::string> lines =
        in_a && cells_b.contains(id) ? differences(a, cells_a.at(id), b, cells_b.at(id))
                                     : std::vector{fmt::format("only in {}", in_a ? "A" : "B")};
    if (lines.empty()) continue;
    ++differing;
    out << fmt::format("\nDIFFERS {}\n  {}\n", id, fmt::join(lines, "\n  "));
  }
  out << fmt::format("\n{} of {} cells differ\n", differing, ids.size());
  return differing > 0;
}

}  // namespace amp_regress
