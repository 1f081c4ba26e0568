// Each command returns its exit status, and throws InputError for a bad call or bad input.
#pragma once

#include <chrono>

#include "harness/cli/options.h"
#include "harness/report/run_report.h"
#include "harness/suite/shard.h"
#include "harness/suite/suite_run.h"

namespace amp_regress {

inline constexpr int exit_passed = 0;
inline constexpr int exit_failed = 1;
inline constexpr int exit_bad_input = 2;

int check_cells(const Options& options, const SuiteOptions& suite);
int accept_goldens(const Options& options, const SuiteOptions& suite);
int run_one_cell(const Options& options);
int explain_one_cell(const Options& options);
int merge_reports(const Options& options);
int list_devices();
int calibrate_against(const std::string& file);
int save_capture(const Options& options);

SuiteOptions suite_options(const Options& options,
                           const std::filesystem::path& default_golden_folder);

/// The selected cells, or with --shard a part of them.
ShardedCells chosen_cells(const Options& options);

/// What --version prints.
std::string version_text();

/// To standard error.
void complain(std::string_view message);
void warn(std::string_view message);
void warn_of_orphaned_goldens(const std::filesystem::path& golden_folder);

/// A report with no cells yet. `plan` is that of `chosen_cells`.
RunReport empty_report(const Options& options, std::uint64_t plan = 0);

/// Sets how long the run took, and when it ended.
void finish_report(RunReport& report, std::chrono::steady_clock::time_point start);

/// Writes the report to --out, if that was given, and prints it.
void publish(const RunReport& report, const Options& options);

/// Adds a cell to the report, with its environment and its scenario's source.
void add_verdict(RunReport& report, const Cell& cell, Verdict verdict);

}  // namespace amp_regress
