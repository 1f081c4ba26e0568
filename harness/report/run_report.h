#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/trace/verdict.h"

namespace amp_regress {

/// The reason of a cell that was skipped because a signal stopped the run.
inline constexpr std::string_view interrupted_reason = "interrupted before it finished";

inline constexpr int shard_limit = 4096;

struct Shard {
  int index = 1;  ///< From 1.
  int count = 1;
};

/// A shard that was run. Shards belong together if they have the same plan.
struct ShardRecord {
  Shard shard;
  std::uint64_t plan = 0;  ///< A digest of every selected cell's name and shard.
  std::string selection;   ///< The options that selected the cells, for messages.
};

/// Something other than a failed cell that fails a report.
struct Problem {
  enum class Kind : std::uint8_t {
    unreadable,
    mixed_seeds,
    conflict,
    missing_shard,
    missing_device,
    interrupted,
  };
  Kind kind = Kind::unreadable;
  std::string message;
};

/// How a cell differs from the baseline's.
struct CellChange {
  /// The most urgent first.
  enum class Kind : std::uint8_t { newly_failing, fixed, outcome, not_run, added, numbers };
  Kind kind = Kind::numbers;
  std::string id;
  std::string detail;
};

struct BaselineChanges {
  std::vector<std::string> environment;  ///< "key old -> new"
  std::vector<CellChange> cells;         ///< By kind.
};

/// What results.json says of a trace.
struct TraceSummary {
  std::uint64_t digest = 0;
  int steps = 0;
  int skipped_steps = 0;
  std::optional<int> first_bad_grad_step;
  std::optional<int> first_bad_loss_step;
  std::vector<std::string> unemulated_ops;
};

/// What one call of the program found, or several that were merged.
struct RunReport {
  Properties environment;
  std::vector<Verdict> cells;
  std::map<std::string, std::string> sources;  ///< Each scenario's public report.
  std::optional<std::uint64_t> seed;           ///< If set, outcomes alone were judged.
  bool interrupted = false;
  double seconds = 0;    ///< After a merge, those of the longest part.
  std::string finished;  ///< From `current_time`; may be empty.
  std::vector<ShardRecord> shards;

  bool merged = false;
  std::vector<std::string> required_devices;
  std::vector<Problem> problems;
  std::optional<BaselineChanges> baseline;
  /// By cell name, for cells that were read from results.json without their traces.
  std::map<std::string, TraceSummary> stored_summaries;
};

/// As results.json spells them.
std::string_view name_of(Problem::Kind kind);
std::string_view name_of(CellChange::Kind kind);

/// In UTC, as in 2026-01-31T02:00:00Z.
std::string current_time();

/// Empty for a cell that left no trace.
std::optional<TraceSummary> summary_of(const RunReport& report, const Verdict& cell);

bool was_cut_off(const Verdict& cell);

/// `report.problems`, with the interruption of a run that was not merged.
std::vector<Problem> problems_of(const RunReport& report);

/// No cell failed, and there is no problem.
bool has_passed(const RunReport& report);

}  // namespace amp_regress
