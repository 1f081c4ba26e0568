#pragma once

#include <filesystem>
#include <ostream>

#include "harness/compare/run_diff.h"

namespace amp_regress {

/// Compares two folders of `check --trace-ops`, or two of the suite cell by cell, and prints that.
RunDiff print_folder_diff(std::ostream& out, const std::filesystem::path& a,
                          const std::filesystem::path& b);

}  // namespace amp_regress
