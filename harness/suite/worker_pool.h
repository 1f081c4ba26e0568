#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <vector>

#include "harness/report/progress.h"
#include "harness/suite/job.h"
#include "harness/suite/worker_process.h"

namespace amp_regress {

struct PoolOptions {
  int jobs = 0;          ///< With 0, as many as the cores and the memory allow.
  double timeout = 300;  ///< Seconds without a finished step, after which a worker has hung.
};

/// Runs jobs in worker processes, in the order given. A crash or a hang costs one job.
class WorkerPool {
 public:
  using Ticket = std::size_t;

  explicit WorkerPool(const PoolOptions& options);

  Ticket submit(Job job);

  /// Keeps every worker busy until this job is done. Null if a signal stopped the run first.
  const JobResult* wait_for(Ticket ticket);

 private:
  struct Slot {
    std::unique_ptr<WorkerProcess> worker;
    std::optional<Ticket> ticket;
    std::chrono::duration<double> silence{};
  };

  void start_jobs();
  void collect_results();
  void finish(Slot& slot, JobResult result);

  std::chrono::duration<double> timeout_;
  std::vector<Slot> slots_;
  std::vector<Job> jobs_;
  std::deque<std::optional<JobResult>> results_;
  Ticket next_ = 0;
  std::size_t finished_ = 0;
  ProgressLine progress_;
};

/// From now on SIGINT, SIGTERM and SIGHUP stop the pools, and not the process, so that the
/// finished results can still be reported.
void stop_pools_on_signals();

/// The signal that did, or 0.
int stopping_signal();

}  // namespace amp_regress
