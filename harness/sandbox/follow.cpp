#include "harness/sandbox/follow.h"

#include <cstdlib>
#include <cstring>

#include "harness/sandbox/kernel.h"

namespace amp_regress::sandbox {
namespace {

const char* mailbox_at_start = nullptr;
bool is_followed = false;

void leave_note(const std::string& name, std::string_view text = {}) {
  const OpenFile file(mailbox() + name, O_WRONLY | O_CREAT | O_TRUNC);
  kernel_call(SYS_write, file.get(), text.data(), text.size());
}

[[gnu::constructor]] void note_program() {
  const char* const folder = std::getenv(mailbox_variable);
  if (folder == nullptr) return;
  mailbox_at_start = strdup(folder);
  leave_note(std::string("/programs/") + program_invocation_short_name);
}

}  // namespace

const char* mailbox() {
  const char* const folder = std::getenv(mailbox_variable);
  return folder != nullptr ? folder : mailbox_at_start;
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
