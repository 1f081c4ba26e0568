// Reading the folders of a merge.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "harness/report/merge.h"
#include "harness/report/results_file.h"

namespace amp_regress {

/// One folder.
struct MergePart {
  std::filesystem::path folder;
  StoredResults results;
  bool is_output = false;  ///< The merged report goes here. Then there is no other part.

  std::map<std::uint64_t, Trace> references;  ///< Those read so far.
  std::size_t absent_traces = 0;
  std::vector<std::string> trace_errors;
};

/// At least one part. Adds a problem to `merged` for each folder that cannot be read.
std::vector<MergePart> read_parts(const MergeRequest& request, Merged& merged);

/// Gives one of the part's cells its own trace, its golden's and its control's. A trace that cannot
/// be had is counted in `part`, and costs the cell only its plots.
void load_traces(MergePart& part, Verdict& cell);

/// A warning for traces that are absent, and a problem for damaged ones.
void report_lost_traces(const MergePart& part, Merged& merged);

}  // namespace amp_regress
