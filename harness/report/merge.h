#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "harness/report/run_report.h"

namespace amp_regress {

struct MergeRequest {
  std::vector<std::filesystem::path> folders;
  std::vector<std::string> required_devices;
  std::optional<std::filesystem::path> out;  ///< Where the result will be written.
};

struct Merged {
  RunReport report;
  std::vector<std::string> warnings;
};

/// One report from output folders. What is missing, unreadable or in conflict becomes one of its
/// problems, so that the rest is still reported. Throws InputError if no folder can be read, or if
/// writing to `out` would replace one of several runs.
Merged merge_folders(const MergeRequest& request);

}  // namespace amp_regress
