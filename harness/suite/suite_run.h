#pragma once

#include <filesystem>
#include <map>

#include "harness/suite/cell_verdict.h"
#include "harness/suite/worker_pool.h"

namespace amp_regress {

struct SuiteOptions {
  PoolOptions pool;
  std::filesystem::path golden_folder;
  bool golden_folder_is_default = true;
  std::optional<std::uint64_t> seed;  ///< If set, outcomes alone are judged.
  bool always_tolerant = false;
  int rounding_variant = 0;
  std::optional<std::filesystem::path> op_trace_folder;
};

/// Runs cells and judges them. Cells with the same arithmetic share a run, and each scenario's
/// control runs once.
class SuiteRun {
 public:
  SuiteRun(const std::vector<Cell>& cells, SuiteOptions options);

  /// Waits for one of the cells, and judges its outcome and its resumed run. Empty if a signal
  /// stopped the run first.
  std::optional<Verdict> verdict_without_golden(const Cell& cell);

  /// The same, with the golden compared too. On a real GPU a failed cell is run once more, and
  /// stays failed.
  std::optional<Verdict> verdict(const Cell& cell);

  [[nodiscard]] std::filesystem::path golden_file(const Cell& cell) const;

  WorkerPool& pool() { return pool_; }

 private:
  using Ticket = WorkerPool::Ticket;

  void submit(const Cell& cell);
  [[nodiscard]] Ticket ticket_of(const Cell& cell) const;
  [[nodiscard]] Cell as_it_ran(Cell cell) const;
  const JobResult* rerun_of(const Cell& cell);
  const JobResult* control_for(const Cell& cell);
  std::optional<Verdict> judge_run(const Cell& cell, const JobResult* result);
  void compare_with_golden(Verdict& verdict, const Cell& cell) const;
  void add_real_gpu_findings(Verdict& verdict, const Cell& cell);

  SuiteOptions options_;
  WorkerPool pool_;
  std::map<std::string, Ticket> tickets_;  ///< By the cell's name, like the next two.
  std::map<std::string, Ticket> reruns_;
  std::map<std::string, Ticket> probes_;
};

Job job_for(const Cell& cell);

}  // namespace amp_regress
