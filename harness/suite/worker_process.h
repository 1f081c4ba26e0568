#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "harness/io/descriptor.h"
#include "harness/suite/job.h"
#include "harness/suite/line_reader.h"

namespace amp_regress {

/// The parent's handle on one worker. Destroying it kills the worker.
class WorkerProcess {
 public:
  WorkerProcess();
  ~WorkerProcess() { stop(); }
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  void send(const Job& job);

  /// Call when `socket()` is readable. Gives the job's result once it is in, or the worker died.
  std::optional<JobResult> receive();

  [[nodiscard]] int socket() const { return socket_.get(); }
  [[nodiscard]] bool is_alive() const { return pid_ > 0; }

 private:
  /// Returns the status from waitpid().
  int stop();

  pid_t pid_ = 0;
  Descriptor socket_;
  LineReader reader_;
};

}  // namespace amp_regress
