#include "harness/report/folder_diff.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/report/output_folder.h"
#include "harness/trace/comparison.h"
#include "harness/trace/op_trace.h"
#include "harness/trace/trace_file.h"

namespace amp_regress {
namespace {

namespace fs = std::filesystem;

Trace load_trace(const fs::path& folder, const StoredCell& cell) {
  const fs::path file = trace_file(folder, cell.name);
  Trace trace = parse_trace(read_file(file), file.string());
  if (digest_of(trace) != cell.digest) {
    throw InputError(
        fmt::format("{}: from another run than the results.json beside it", file.string()));
  }
  return trace;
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
  const Trace trace_a = load_trace(folder_a, a);
  const Trace trace_b = load_trace(folder_b, b);
  const auto difference = first_difference(trace_b, trace_a);
  if (!difference) return {};

  std::vector<std::string> lines{"in B, " + describe(*difference, "A")};
  const auto settings = changes_between(trace_a.settings, trace_b.settings);
  if (!settings.empty()) lines.push_back(fmt::format("settings: {}", fmt::join(settings, ", ")));
  if (a.has_op_trace && b.has_op_trace) {
    const auto op = first_differing_op(load_op_trace(folder_a, a), load_op_trace(folder_b, b));
    lines.push_back("first op: " + op.value_or("none differs in the steps that both recorded"));
  } else {
    lines.push_back(fmt::format(
        "for the first op, record both again:  amp_regress run {} --trace-ops --out DIR",
        a.name.id()));
  }
  return lines;
}

}  // namespace

bool print_folder_diff(std::ostream& out, const fs::path& a, const fs::path& b) {
  const StoredResults results_a = read_results(a);
  const StoredResults results_b = read_results(b);
  const auto changes = changes_between(results_a.environment, results_b.environment);
  out << fmt::format("A: {}\nB: {}\nenvironment: {}\n", a.string(), b.string(),
                     changes.empty() ? "the same" : fmt::to_string(fmt::join(changes, ", ")));

  std::set<std::string> ids;
  for (const StoredResults* results : {&results_a, &results_b}) {
    for (const auto& [id, cell] : results->cells) ids.insert(id);
  }
  int differing = 0;
  for (const std::string& id : ids) {
    const bool in_a = results_a.cells.contains(id);
    const std::vector<std::string> lines =
        in_a && results_b.cells.contains(id)
            ? differences(a, results_a.cells.at(id), b, results_b.cells.at(id))
            : std::vector{fmt::format("only in {}", in_a ? "A" : "B")};
    if (lines.empty()) continue;
    ++differing;
    out << fmt::format("\nDIFFERS {}\n  {}\n", id, fmt::join(lines, "\n  "));
  }
  out << fmt::format("\n{} of {} cells differ\n", differing, ids.size());
  return differing > 0;
}

}  // namespace amp_regress
