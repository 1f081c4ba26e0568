#include "harness/suite/worker.h"
#include "harness/diagnosis/causes/torch_messages.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <map>
#include <set>

#include "harness/arithmetic/vector_target.h"
#include "harness/io/descriptor.h"
#include "harness/io/input_error.h"
#include "harness/suite/line_reader.h"
#include "harness/suite/run_job.h"

namespace amp_regress {
namespace {

constexpr const char* worker_variable = "AMP_REGRESS_WORKER";

bool has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") != 0 && __builtin_cpu_supports("fma") != 0;
#else
  return false;
#endif
}

JobResult run_with_chosen_kernels(const Job& job, const std::function<void()>& on_step) {
  try {
    if (const char* const target = std::getenv("AMP_REGRESS_VECTOR_TARGET"))
      use_vector_target(target);
  } catch (const InputError& error) {
    return {.failure = std::string("AMP_REGRESS_VECTOR_TARGET: ") + error.what(),
            .is_bad_input = true};
  }
  return run_job(job, on_step);
}

// Deterministic mode warns at every call of a kernel that adds in no fixed order. Those warnings go
// into the job's result, for `accept`. Any other is printed once.
class WorkerWarnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    const std::string& message = warning.msg();
    if (torch_says::not_deterministic.is_in(message)) {
      of_this_job_.insert(message);
    } else if (printed_.insert(message).second) {
      c10::WarningHandler::process(warning);
    }
  }

  void move_into(JobResult& result) {
    result.warnings.insert(result.warnings.end(), of_this_job_.begin(), of_this_job_.end());
    of_this_job_.clear();
  }

 private:
  std::set<std::string> of_this_job_;
  std::set<std::string> printed_;
};

void serve() {
  at::set_num_threads(1);
  WorkerWarnings warnings;
  const c10::WarningUtils::WarningHandlerGuard handling(&warnings);
  // Attention would warn only in a worker's first job.
  const c10::WarningUtils::WarnAlways in_every_job;
  const Descriptor socket(worker_socket);
  const auto send = [&](const std::string& line) {
    if (!socket.write_all(line + '\n')) std::_Exit(EXIT_FAILURE);
  };
  LineReader reader;
  while (reader.read_from(socket)) {
    while (const auto line = reader.next_line()) {
      JobResult result = run_with_chosen_kernels(decode_job(*line), [&] { send(""); });
      warnings.move_into(result);
      std::cout.flush();
      std::fflush(stdout);
      send(encode(result));
    }
  }
}

}  // namespace

void serve_if_worker() {
  if (std::getenv(worker_variable) == nullptr) return;
  // The parent handles Ctrl-C. However it ends, even by kill -9, its workers end with it.
  std::signal(SIGINT, SIG_IGN);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A file-size limit becomes an error from write(), like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  unsetenv(worker_variable);
  serve();
  std::_Exit(EXIT_SUCCESS);
}

std::vector<std::string> worker_environment() {
  // LibTorch and MKL read these once, as they load. `sum` varies with the thread count, `softmax`
  // with the vector width, and `exp` and `log` with MKL's code path.
  std::map<std::string, std::string> variables{
      {worker_variable, "1"},
      {"OMP_NUM_THREADS", "1"},
      {"MKL_NUM_THREADS", "1"},
      {"MKL_CBWR", "COMPATIBLE"},
      {"ATEN_CPU_CAPABILITY", has_avx2() ? "avx2" : "default"},
      {"CUBLAS_WORKSPACE_CONFIG", ":4096:8"}};
  // These would overrule the settings that a cell records.
  const std::set<std::string> dropped{"NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
                                      "CUBLASLT_WORKSPACE_SIZE"};
  std::vector<std::string> environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    if (!variables.contains(name) && !dropped.contains(name)) environment.push_back(text);
  }
  for (const auto& [name, value] : variables) environment.push_back((name + '=').append(value));
  return environment;
}

}  // namespace amp_regress
