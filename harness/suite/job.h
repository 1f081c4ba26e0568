// What goes to a worker process, and what comes back.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/trace/cell_name.h"
#include "harness/trace/trace.h"

namespace amp_regress {

inline constexpr std::uint64_t default_seed = 0;

/// One training run. Empty paths are not used.
struct Job {
  CellName cell;
  int cuda_index = 0;
  std::optional<std::uint64_t> seed;  ///< By default the checkpoint's, or else `default_seed`.
  std::optional<int> steps;           ///< From the start of training; by default the scenario's.
  std::optional<double> loss_scale;
  int rounding_variant = 0;  ///< See Emulation.
  bool round_trip = false;   ///< Also run the second half again, from a checkpoint.
  bool explain = false;      ///< Explains the run, and gives no trace.
  bool verbose = false;      ///< Explains it in detail.
  bool probe = false;        ///< Runs the scenario's probe, and trains nothing.
  std::string resume_file;
  std::string save_file;
  std::string op_trace_file;
};

struct JobResult {
  std::optional<Trace> trace;  ///< Empty if the job broke down.
  std::optional<Trace> resumed;
  int resumed_at = 0;
  std::vector<std::string> warnings;
  std::string failure;  ///< Why it did, or why the checkpoint was not saved.
  bool is_bad_input = false;
  std::vector<std::string> notes;  ///< The probe's.
  std::string explanation;         ///< As text, and as explain.json.
  std::string explanation_json;
};

/// Each is one line of JSON, without its line end.
std::string encode(const Job& job);
std::string encode(const JobResult& result);
Job decode_job(std::string_view line);
JobResult decode_result(std::string_view line);

}  // namespace amp_regress
