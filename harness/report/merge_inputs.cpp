#include "harness/report/merge_inputs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "harness/io/input_error.h"
#include "harness/io/names.h"
#include "harness/report/output_folder.h"
#include "harness/report/wording.h"

namespace amp_regress {
namespace {

namespace fs = std::filesystem;

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error) || error;
}

fs::path identity_of(const fs::path& folder) {
  std::error_code error;
  const fs::path resolved = fs::canonical(folder, error);
  return error ? folder : resolved;
}

// For the two ways in which a call is often one level off.
std::string hint_for(const fs::path& folder) {
  std::error_code error;
  if (fs::is_regular_file(folder, error)) return "\n  report takes the folders that --out wrote";
  if (is_there(results_file(folder))) return "";
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    if (!fs::is_regular_file(results_file(entry.path()), error)) continue;
    return fmt::format("\n  the folders in it have results, so try {}*",
                       shell_quoted((folder / "").string()));
  }
  return "";
}

// `report out/* --out out/all` names its own output from the second time on.
bool is_earlier_output(const fs::path& folder) {
  if (!is_there(results_file(folder))) return true;
  if (read_results(folder).report.merged) return true;
  throw InputError(
      fmt::format("--out {} would replace the results of one of the runs; choose another folder",
                  folder.string()));
}

}  // namespace

std::vector<MergePart> read_parts(const MergeRequest& request, Merged& merged) {
  std::set<fs::path> seen;
  std::vector<fs::path> folders = request.folders;
  std::erase_if(folders,
                [&](const fs::path& one) { return !seen.insert(identity_of(one)).second; });

  std::vector<MergePart> parts;
  std::vector<std::string> errors;
  for (const fs::path& folder : folders) {
    const bool is_output = request.out && identity_of(*request.out) == identity_of(folder);
    if (is_output && folders.size() > 1 && is_earlier_output(folder)) {
      merged.warnings.push_back(
          fmt::format("{} is where this report goes, so it is not read", folder.string()));
      continue;
    }
    try {
      parts.push_back({.folder = folder, .results = read_results(folder), .is_output = is_output});
    } catch (const InputError& error) {
      errors.push_back(error.what() + hint_for(folder));
    }
  }
  if (parts.empty()) throw InputError(fmt::to_string(fmt::join(errors, "\n")));
  for (const std::string& error : errors) {
    merged.report.problems.push_back({.kind = Problem::Kind::unreadable, .message = error});
  }
  return parts;
}

void load_traces(MergePart& part, Verdict& cell) {
  // Op traces are large, and stay where they were recorded.
  cell.has_op_trace = cell.has_op_trace && part.is_output;
  const auto summary = summary_of(part.results.report, cell);
  if (!summary) return;
  if (!is_there(trace_file(part.folder, cell.name))) {
    ++part.absent_traces;
    return;
  }
  const auto trace_for =
      [&](const std::optional<TraceReference>& reference) -> std::optional<Trace> {
    if (!reference) return std::nullopt;
    if (!reference->key) return cell.trace;
    const std::uint64_t key = *reference->key;
    if (!part.references.contains(key)) {
      part.references.emplace(key, read_reference_trace(part.folder, key));
    }
    return part.references.at(key);
  };
  try {
    cell.trace = read_cell_trace(part.folder, cell.name, summary->digest);
    const TraceReferences& references = part.results.references.at(cell.name.id());
    cell.golden_trace = trace_for(references.golden);
    cell.control_trace = trace_for(references.control);
  } catch (const InputError& error) {
    part.trace_errors.emplace_back(error.what());
  }
}

void report_lost_traces(const MergePart& part, Merged& merged) {
  if (part.absent_traces > 0) {
    merged.warnings.push_back(fmt::format("{} lacks the traces of {}, which get no plots",
                                          part.folder.string(),
                                          counted(part.absent_traces, "cell")));
  }
  if (part.trace_errors.empty()) return;
  const std::size_t others = part.trace_errors.size() - 1;
  merged.report.problems.push_back(
      {.kind = Problem::Kind::unreadable,
       .message = part.trace_errors[0] +
                  (others == 0 ? ""
                               : fmt::format("\n  the traces of {} more cannot be read either",
                                             counted(others, "cell")))});
}

}  // namespace amp_regress
