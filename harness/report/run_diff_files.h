// What `diff --out` and `check --golden --out` write.
#pragma once

#include <filesystem>

#include "harness/compare/run_diff.h"

namespace amp_regress {

/// diff.json and its page.
void write_diff_files(const std::filesystem::path& folder, const RunDiff& diff);

/// junit.xml, with one test that fails if the run is different from its golden.
void write_golden_junit(const std::filesystem::path& folder, const RunDiff& diff);

}  // namespace amp_regress
