#include "harness/sandbox/follow.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "harness/sandbox/kernel.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

const char* mailbox_at_start = nullptr;
bool is_followed = false;

void leave_note(const std::string& name, std::string_view text = {}) {
  const OpenFile file(mailbox() + name, O_WRONLY | O_CREAT | O_TRUNC);
  kernel_call(SYS_write, file.get(), text.data(), text.size());
}

[[gnu::constructor]] void remember_mailbox() {
  if (const char* folder = std::getenv(mailbox_variable)) mailbox_at_start = strdup(folder);
}

// These have a daemon or another machine do the work, which neither we nor the sandbox reach.
constexpr std::array<std::string_view, 11> remote_launchers{
    "bsub",   "docker", "kubectl", "pdsh",        "podman", "qsub",
    "sbatch", "srun",   "ssh",     "systemd-run", "tmux"};

// git, rsync and scp fetch files through ssh.
bool only_downloads(char* const* arguments) {
  for (; *arguments != nullptr; ++arguments) {
    const std::string_view word = *arguments;
    if (word == "-G" || word == "--sender" || word.starts_with("git-upload-pack") ||
        word.starts_with("scp -f")) {
      return true;
    }
  }
  return false;
}

}  // namespace

const char* mailbox() {
  const char* const folder = std::getenv(mailbox_variable);
  return folder != nullptr ? folder : mailbox_at_start;
}

int refusal_to_start(const char* path, char* const* arguments) {
  const std::string_view whole = path;
  const std::string_view name = whole.substr(whole.rfind('/') + 1);
  if (mailbox() == nullptr || std::ranges::count(remote_launchers, name) == 0 ||
      (name != whole && error_of(SYS_faccessat, AT_FDCWD, path, X_OK) != 0) ||
      (name == "ssh" && only_downloads(arguments))) {
    return 0;
  }
  leave_note("/remote_launchers/" + std::string(name));
  return has_private_files() ? EPERM : 0;
}

void note_library(const char* name) {
  if (is_followed || name == nullptr || mailbox() == nullptr ||
      std::strstr(name, "/torch/_C.") == nullptr) {
    return;
  }
  std::array<char, 200> command;
  const OpenFile own("/proc/self/cmdline", O_RDONLY);
  const long size = kernel_call(SYS_read, own.get(), command.data(), command.size());
  leave_note("/unfollowed/" + std::to_string(getpid()),
             {command.data(), size > 0 ? static_cast<std::size_t>(size) : 0});
}

extern "C" [[gnu::visibility("default")]] void amp_regress_note_followed() { is_followed = true; }

}  // namespace amp_regress::sandbox
