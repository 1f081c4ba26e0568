#include "harness/report/output_folder.h"

#include <fmt/format.h>

#include <set>

#include "harness/io/digest.h"
#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/report/html.h"
#include "harness/report/junit.h"
#include "harness/report/markdown.h"
#include "harness/trace/trace_file.h"

namespace amp_regress {
namespace {

namespace fs = std::filesystem;

fs::path reference_file(const fs::path& folder, std::uint64_t key) {
  return folder / "references" / (to_hex(key) + ".json");
}

// Names become paths, and must be read back.
void check_names(const RunReport& report) {
  std::set<std::string> ids;
  for (const Verdict& cell : report.cells) {
    const std::string id = cell.name.id();
    if (!parse_cell_name(id)) {
      throw InputError(fmt::format("cannot report {}: names use only a-z, 0-9 and _", id));
    }
    if (!ids.insert(id).second) throw InputError(fmt::format("two cells are named {}", id));
  }
}

void write_traces(const fs::path& folder, const RunReport& report) {
  std::set<std::uint64_t> written;
  for (const Verdict& cell : report.cells) {
    if (cell.trace) write_file(trace_file(folder, cell.name), trace_text(*cell.trace));
    for (const auto* other : {&cell.golden_trace, &cell.control_trace}) {
      const auto key = reference_to(*other, cell).value_or(TraceReference{}).key;
      if (key && written.insert(*key).second) {
        write_file(reference_file(folder, *key), trace_text(**other));
      }
    }
  }
}

}  // namespace

fs::path results_file(const fs::path& folder) { return folder / "results.json"; }

fs::path trace_file(const fs::path& folder, const CellName& cell) {
  return folder / "traces" / cell.file();
}

fs::path op_trace_file(const fs::path& folder, const CellName& cell) {
  return folder / "ops" / cell.file();
}

void write_output_folder(const fs::path& folder, const RunReport& report) {
  check_names(report);
  // results.json never names a trace that is not there yet, and `report` can remake the rest.
  write_traces(folder, report);
  write_file(results_file(folder), results_text(report));
  write_file(folder / "junit.xml", junit_text(report));
  write_file(folder / "summary.md", markdown_text(report));
  write_file(folder / "report.html", html_text(report));
}

StoredResults read_results(const fs::path& folder) {
  const fs::path file = results_file(folder);
  return parse_results(read_file(file), file.string());
}

Trace read_cell_trace(const fs::path& folder, const CellName& cell, std::uint64_t digest) {
  const fs::path file = trace_file(folder, cell);
  Trace trace = parse_trace(read_file(file), file.string());
  if (digest_of(trace) != digest) {
    throw InputError(
        fmt::format("{}: from another run than the results.json beside it", file.string()));
  }
  return trace;
}

Trace read_reference_trace(const fs::path& folder, std::uint64_t key) {
  const fs::path file = reference_file(folder, key);
  return parse_trace(read_file(file), file.string());
}

}  // namespace amp_regress
