#include <algorithm>
#include <iostream>

#include "harness/cli/commands.h"
#include "harness/io/input_error.h"
#include "harness/report/baseline.h"
#include "harness/report/merge.h"
#include "harness/report/output_folder.h"

namespace amp_regress {

int merge_reports(const Options& options) {
  // Read before anything is written, so that --out may be the baseline's folder.
  std::optional<StoredResults> baseline;
  if (options.baseline) baseline = read_results(*options.baseline);
  Merged merged = merge_folders({.folders = {options.folders.begin(), options.folders.end()},
                                 .required_devices = options.required_devices,
                                 .out = options.out});
  RunReport& report = merged.report;
  std::ranges::for_each(merged.warnings, warn);
  if (has_passed(report)) {
    if (report.cells.empty()) throw InputError("these folders hold no cell");
    if (std::ranges::count(report.cells, Status::pass, &Verdict::status) == 0) {
      warn("every cell was skipped, so nothing was checked");
    }
  }
  if (baseline) report.baseline = changes_since(baseline->report, report);

  publish(report, options);
  int status = has_passed(report) ? exit_passed : exit_failed;
  for (const Problem& problem : report.problems) {
    complain(problem.message);
    if (problem.kind == Problem::Kind::unreadable) status = exit_bad_input;
  }
  return status;
}

}  // namespace amp_regress
