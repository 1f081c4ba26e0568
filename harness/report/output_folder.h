// What --out holds: results.json, traces/, and with --trace-ops also ops/.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "harness/report/run_report.h"

namespace amp_regress {

void write_output_folder(const std::filesystem::path& folder, const RunReport& report);

std::filesystem::path trace_file(const std::filesystem::path& folder, const CellName& cell);
std::filesystem::path op_trace_file(const std::filesystem::path& folder, const CellName& cell);

struct StoredCell {
  CellName name;
  std::optional<std::uint64_t> digest;  ///< Empty for a cell that left no trace.
  bool has_op_trace = false;
  bool was_skipped = false;  ///< On purpose, and not by an interruption.
};

struct StoredResults {
  Properties environment;
  std::map<std::string, StoredCell> cells;
};

StoredResults parse_results(std::string_view text, const std::string& file);
StoredResults read_results(const std::filesystem::path& folder);

}  // namespace amp_regress
