#include <algorithm>
#include <chrono>
#include <iostream>
#include <set>

#include "harness/cli/commands.h"
#include "harness/io/files.h"
#include "harness/suite/cells.h"

namespace amp_regress {
namespace {

int exit_status_of(const RunReport& report) {
  std::set<std::string> bad_inputs;
  bool failed = false;
  for (const Verdict& cell : report.cells) {
    failed = failed || cell.status == Status::fail;
    if (!cell.bad_input.empty()) bad_inputs.insert(cell.bad_input);
  }
  for (const std::string& message : bad_inputs) complain(message);
  if (!bad_inputs.empty()) return exit_bad_input;
  return failed ? exit_failed : exit_passed;
}

}  // namespace

int check_cells(const Options& options, const SuiteOptions& suite) {
  const auto start = std::chrono::steady_clock::now();
  const auto [cells, plan] = chosen_cells(options);
  if (options.out) prepare_folder(*options.out);
  if (!options.seed) warn_of_orphaned_goldens(suite.golden_folder);

  if (!cells.empty() &&
      std::ranges::none_of(cells, [](const Cell& cell) { return skip_reason(cell).empty(); })) {
    warn(options.shard ? "every cell of this shard is skipped"
                       : "every selected cell is skipped, so nothing is checked");
  }

  stop_pools_on_signals();
  SuiteRun run(cells, suite);
  RunReport report = empty_report(options, plan);
  for (const Cell& cell : cells) {
    std::optional<Verdict> verdict = run.verdict(cell);
    report.interrupted = report.interrupted || !verdict;
    add_verdict(report, cell, verdict.value_or(skipped(cell, std::string(interrupted_reason))));
  }
  finish_report(report, start);
  publish(report, options);
  return exit_status_of(report);
}

}  // namespace amp_regress
