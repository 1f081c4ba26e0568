#pragma once

#include <chrono>
#include <deque>
#include <map>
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

/// Runs jobs in worker processes, in the order given as far as the real GPUs have room. A crash or
/// a hang costs one job.
class WorkerPool {
 public:
  using Ticket = std::size_t;

  explicit WorkerPool(const PoolOptions& options);

  Ticket submit(Job job);

  /// Runs it ahead of the waiting jobs, and in a new process.
  Ticket submit_afresh(Job job);

  [[nodiscard]] const Job& job(Ticket ticket) const { return jobs_.at(ticket); }

  /// Keeps every worker busy until this job is done. Null if a signal stopped the run first.
  const JobResult* wait_for(Ticket ticket);

 private:
  struct Slot {
    std::unique_ptr<WorkerProcess> worker;
    std::optional<Ticket> ticket;
    std::optional<int> card;  ///< The real GPU on which the worker holds a CUDA context.
    std::chrono::duration<double> silence{};
  };
  struct Waiting {
    Ticket ticket = 0;
    std::optional<int> card;
    bool needs_new_worker = false;
  };

  Waiting add(Job job);
  std::deque<Waiting>::iterator next_for(const Slot& slot);
  void start_jobs();
  void collect_results();
  void finish(Slot& slot, JobResult result);

  std::chrono::duration<double> timeout_;
  bool has_chosen_size_;
  std::vector<Slot> slots_;
  std::map<int, int> most_workers_;  ///< By card.
  std::vector<Job> jobs_;
  std::deque<std::optional<JobResult>> results_;
  std::deque<Waiting> waiting_;
  std::size_t finished_ = 0;
  ProgressLine progress_;
};

/// From now on SIGINT, SIGTERM and SIGHUP stop the pools, and not the process, so that the
/// finished results can still be reported.
void stop_pools_on_signals();

/// The signal that did, or 0.
int stopping_signal();

}  // namespace amp_regress
