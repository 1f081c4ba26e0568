#include "harness/suite/worker_process.h"

#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <vector>

#include "harness/io/input_error.h"
#include "harness/io/names.h"
#include "harness/suite/worker.h"

namespace amp_regress {
namespace {

std::vector<std::string> worker_command() {
  // This link still leads to the running program after a rebuild has replaced its file.
  constexpr const char* this_program = "/proc/self/exe";
  const char* const wrapper = std::getenv("AMP_REGRESS_WORKER_WRAPPER");
  std::vector<std::string> words = split(wrapper == nullptr ? "" : wrapper, ' ');
  std::erase(words, "");
  words.push_back(words.empty() ? this_program
                                : std::filesystem::read_symlink(this_program).string());
  return words;
}

std::vector<char*> null_terminated(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::string cause_of_death(int status) {
  if (!WIFSIGNALED(status))
    return fmt::format("the worker exited with status {}", WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  return fmt::format("the worker crashed with signal {} ({}){}", signal, strsignal(signal),
                     signal == SIGKILL ? "; the machine may have run out of memory" : "");
}

}  // namespace

WorkerProcess::WorkerProcess() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw InputError(fmt::format("cannot connect to a worker: {}", std::strerror(errno)));
  }
  socket_ = Descriptor(ends[0]);
  const Descriptor workers_end(ends[1]);

  std::vector<std::string> command = worker_command();
  const std::string program = command[0];
  if (command.size() == 1) command = {program_invocation_name, "(worker)"};  // What ps shows.
  std::vector<std::string> environment = worker_environment();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, workers_end.get(), worker_socket);
  // What a scenario prints must not mix with a report that is piped.
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  const int error =
      posix_spawnp(&pid_, program.c_str(), &actions, nullptr, null_terminated(command).data(),
                   null_terminated(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw InputError(
        fmt::format("cannot start a worker with {}: {}", program, std::strerror(error)));
  }
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes what the worker is doing.
void WorkerProcess::send(const Job& job) {
  const std::string line = encode(job) + '\n';
  // If the worker has died, receive() finds the socket closed and says why.
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return;
    if (count > 0) rest.remove_prefix(count);
  }
}

std::optional<JobResult> WorkerProcess::receive() {
  if (!reader_.read_from(socket_)) return JobResult{.failure = cause_of_death(stop())};
  while (const auto line = reader_.next_line()) {
    if (!line->empty()) return decode_result(*line);
  }
  return std::nullopt;
}

int WorkerProcess::stop() {
  int status = 0;
  if (!is_alive()) return status;
  kill(pid_, SIGKILL);
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  return status;
}

}  // namespace amp_regress
