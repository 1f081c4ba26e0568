// What several commands share.
#include "harness/cli/commands.h"

#include <fmt/format.h>

#include <iostream>

#include "harness/device/installation.h"
#include "harness/suite/cells.h"

namespace amp_regress {

SuiteOptions suite_options(const Options& options,
                           const std::filesystem::path& default_golden_folder) {
  SuiteOptions suite{.pool = options.pool,
                     .golden_folder = options.golden.value_or(default_golden_folder),
                     .golden_folder_is_default = !options.golden,
                     .seed = options.seed,
                     .always_tolerant = options.tolerant,
                     .rounding_variant = options.rounding_variant};
  if (options.trace_ops) suite.op_trace_folder = options.out;
  return suite;
}

void warn(std::string_view message) { std::cerr << "amp_regress: warning: " << message << '\n'; }

void warn_of_orphaned_goldens(const std::filesystem::path& golden_folder) {
  for (const auto& file : orphaned_goldens(golden_folder)) {
    warn(fmt::format("{} belongs to no cell, and can be deleted", file.string()));
  }
}

void add_verdict(RunReport& report, const Cell& cell, Verdict verdict) {
  if (report.environment.empty()) report.environment = {{"libtorch", libtorch_version()}};
  if (verdict.trace) {
    report.environment.insert(verdict.trace->environment.begin(), verdict.trace->environment.end());
  }
  report.sources[cell.scenario->name] = cell.scenario->source;
  report.cells.push_back(std::move(verdict));
}

}  // namespace amp_regress
