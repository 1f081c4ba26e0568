#include "harness/sandbox/journal.h"

#include <algorithm>
#include <atomic>

#include "harness/sandbox/copies.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

std::atomic<bool> has_announced;

std::string error_stream() {
  struct stat status{};
  status_of("", status, STDERR_FILENO);
  return "/stderr-" + std::to_string(status.st_dev) + "-" + std::to_string(status.st_ino);
}

/// Returns whether this call was the one that made the mark.
bool make_mark(const std::string& name) {
  return error_of(SYS_symlinkat, "made", AT_FDCWD, (current_settings()->scratch + name).c_str()) ==
         0;
}

/// Whether a path is a new file in a temporary folder, or lies in one that mkdtemp made there.
bool is_temporary(const std::string& seen) {
  return std::ranges::any_of(current_settings()->temporary_folders, [&](const std::string& folder) {
    if (!is_within(seen, folder)) return false;
    const std::string top = seen.substr(0, seen.find('/', folder.size() + 1));
    struct stat status{};
    return !exists(top) &&
           (top == seen || (status_of(slot_of(top), status) == 0 && (status.st_mode & 077) == 0));
  });
}

bool matters(const std::string& seen, Change change) {
  // A checkpoint is often written under such a name, and then renamed to the one to show.
  const std::string name = seen.substr(seen.rfind('/') + 1);
  if (change == Change::creation && (name.starts_with('.') || name.starts_with("tmp")))
    return false;
  if (name.starts_with("__KMP_REGISTERED_LIB_")) return false;  // OpenMP clears its stale ones.
  return !passes_through(seen) && !is_bytecode(seen) && !is_temporary(seen);
}

}  // namespace

void record(std::string_view kind, std::string_view text) {
  const int error = errno;
  const OpenFile journal(current_settings()->scratch + "/journal", O_WRONLY | O_CREAT | O_APPEND);
  const std::string entry = std::string(kind).append(" ").append(text);
  kernel_call(SYS_write, journal.get(), entry.c_str(), entry.size() + 1);
  errno = error;
}

void say(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string line = "amp_regress: ";
  int continuations = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    // The second range of control characters, 0x80 to 0x9f, follows 0xc2 in UTF-8.
    const bool starts_control =
        byte == 0xc2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xa0;
    const bool continues = (byte & 0xc0) == 0x80;
    if (byte < 0x20 || byte == 0x7f || starts_control || (continues && continuations == 0)) {
      line.append("\\x").append(1, digits[byte >> 4]).append(1, digits[byte & 15]);
      continuations = 0;
    } else {
      line += text[i];
      continuations =
          continues ? continuations - 1 : (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
    }
  }
  line += '\n';
  kernel_call(SYS_write, STDERR_FILENO, line.data(), line.size());
}

void announce(const std::string& seen, Change change) {
  const Settings& settings = *current_settings();
  if (has_announced || settings.is_rerun || !matters(seen, change) ||
      !exists(settings.scratch + error_stream())) {
    return;
  }
  has_announced = true;
  if (!make_mark("/announced")) return;
  const bool is_near = seen.starts_with(settings.working_folder + "/");
  say((is_near ? seen.substr(settings.working_folder.size() + 1) : seen) +
      (change == Change::removal ? " is removed only from" : " goes to") +
      " a private copy, and your files stay as they are. --write lets the command write them.");
}

void remember_error_stream() { make_mark(error_stream()); }

bool is_bytecode(std::string_view path) {
  return path.ends_with("/__pycache__") || path.find("/__pycache__/") != std::string_view::npos;
}

}  // namespace amp_regress::sandbox
