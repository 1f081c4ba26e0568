#include "harness/suite/worker_pool.h"

#include <fmt/format.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>

namespace amp_regress {
namespace {

constexpr std::chrono::milliseconds poll_interval{200};
constexpr std::int64_t memory_per_worker = std::int64_t{1} << 30;

volatile std::sig_atomic_t received_signal = 0;

// A container's limits are in its cgroup; the machine's own figures do not show them.
int default_worker_count() {
  cpu_set_t cores;
  std::int64_t count = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    count = std::min(count, (quota + period - 1) / period);
  }
  std::int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (std::int64_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit) {
    memory = std::min(memory, limit);
  }
  return static_cast<int>(std::max<std::int64_t>(1, std::min(count, memory / memory_per_worker)));
}

}  // namespace

void stop_pools_on_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup, SIGHUP is ignored and should stay so.
    if (std::signal(signal, [](int number) { received_signal = number; }) == SIG_IGN &&
        signal == SIGHUP) {
      std::signal(signal, SIG_IGN);
    }
  }
}

int stopping_signal() { return received_signal; }

WorkerPool::WorkerPool(const PoolOptions& options)
    : timeout_(options.timeout), slots_(options.jobs > 0 ? options.jobs : default_worker_count()) {}

WorkerPool::Ticket WorkerPool::submit(Job job) {
  jobs_.push_back(std::move(job));
  results_.emplace_back();
  return jobs_.size() - 1;
}

const JobResult* WorkerPool::wait_for(Ticket ticket) {
  const std::optional<JobResult>& result = results_.at(ticket);
  while (!result && received_signal == 0) {
    start_jobs();
    progress_.show(finished_, jobs_.size(), jobs_[ticket].cell.id());
    collect_results();
  }
  progress_.clear();
  if (received_signal != 0) {
    slots_.clear();
  } else {
    start_jobs();
  }
  return result ? &*result : nullptr;
}

void WorkerPool::start_jobs() {
  for (Slot& slot : slots_) {
    if (slot.ticket || next_ == jobs_.size()) continue;
    if (!slot.worker) slot.worker = std::make_unique<WorkerProcess>();
    slot.worker->send(jobs_[next_]);
    slot.ticket = next_++;
    slot.silence = {};
  }
}

void WorkerPool::collect_results() {
  std::vector<pollfd> sockets;
  sockets.reserve(slots_.size());
  for (const Slot& slot : slots_) {
    sockets.push_back({.fd = slot.ticket ? slot.worker->socket() : -1, .events = POLLIN});
  }
  const auto start = std::chrono::steady_clock::now();
  poll(sockets.data(), sockets.size(), static_cast<int>(poll_interval.count()));
  // Time spent suspended, after Ctrl-Z, is no hang.
  const auto waited = std::min<std::chrono::duration<double>>(
      std::chrono::steady_clock::now() - start, poll_interval);
  // A signal to the whole process group also ends workers, and that is no crash.
  if (received_signal != 0) return;

  for (std::size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (!slot.ticket) continue;
    slot.silence += waited;
    if (sockets[i].revents != 0) {
      slot.silence = {};
      if (auto result = slot.worker->receive()) finish(slot, std::move(*result));
    } else if (slot.silence > timeout_) {
      finish(slot, {.failure = fmt::format("the worker hung: no step in {} s (see --timeout)",
                                           timeout_.count())});
    }
  }
}

void WorkerPool::finish(Slot& slot, JobResult result) {
  // After an error, a CUDA context may refuse all further work.
  if (!result.trace || result.trace->error) slot.worker.reset();
  if (slot.ticket) results_[*slot.ticket] = std::move(result);
  slot.ticket.reset();
  ++finished_;
}

}  // namespace amp_regress
