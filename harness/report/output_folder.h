// What --out holds: results.json, report.html, junit.xml, summary.md, each cell's trace under
// traces/, the goldens and controls under references/, and with --trace-ops also ops/.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>

#include "harness/report/results_file.h"
#include "harness/report/run_report.h"

namespace amp_regress {

/// Throws InputError for a file that cannot be written, and for a cell whose name is not plain or
/// not its own.
void write_output_folder(const std::filesystem::path& folder, const RunReport& report);

std::filesystem::path results_file(const std::filesystem::path& folder);
std::filesystem::path trace_file(const std::filesystem::path& folder, const CellName& cell);
std::filesystem::path op_trace_file(const std::filesystem::path& folder, const CellName& cell);

StoredResults read_results(const std::filesystem::path& folder);

/// Throws InputError unless the folder holds the trace with this digest.
Trace read_cell_trace(const std::filesystem::path& folder, const CellName& cell,
                      std::uint64_t digest);

Trace read_reference_trace(const std::filesystem::path& folder, std::uint64_t key);

}  // namespace amp_regress
