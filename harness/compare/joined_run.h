// Makes the one trace of a command from what its processes wrote, and a golden from that.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/compare/run_file.h"

namespace amp_regress {

/// `stages` has the files of each job that the command ran, in order, and those by rank. Their
/// steps follow each other. If any step trains, the others are left out. The processes' own
/// environment is added to that of `facts`.
std::string joined_run(const std::vector<std::vector<std::filesystem::path>>& stages,
                       RunFacts facts);

/// The same run, small enough to commit: later steps keep a sample of their probes.
std::string golden_of(const StoredRun& run);

}  // namespace amp_regress
