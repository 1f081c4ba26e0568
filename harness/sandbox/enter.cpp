// The two ways into the sandbox: a program starts with the variable set, or Python asks.

#include <cstdlib>

#include "harness/sandbox/copies.h"
#include "harness/sandbox/journal.h"
#include "harness/sandbox/landlock.h"
#include "harness/sandbox/raw_calls.h"
#include "harness/sandbox/settings.h"
#include "harness/sandbox/uploads.h"

namespace amp_regress::sandbox {
namespace {

/// Is the work of the command's first process, whose children inherit the result.
int confine() {
  if (const int error = plant_trees()) return error;
  remember_error_stream();
  if (has_private_files()) forbid_other_writes();
  return 0;
}

// glibc gives a library's constructors the arguments of main().
[[gnu::constructor]] void enter_at_start(int count, char** arguments) {
  const char* variable = std::getenv(settings_variable);
  if (variable == nullptr || *variable == '\0') return;
  const bool is_first = std::string_view(variable).find('\n') == std::string_view::npos;
  if (current_settings() == nullptr || (is_first && confine() != 0)) {
    std::string_view rest = variable;
    say(std::string(program_invocation_short_name) + " was not started, because " +
        std::string(take_until('\n', rest)) + " is gone or cannot be used, so your files would " +
        "not be protected.");
    _exit(126);
  }
  setenv(settings_variable, current_settings()->text.c_str(), 1);
  catch_raw_calls();
  if (has_private_files()) withhold_upload({arguments, static_cast<std::size_t>(count)});
}

}  // namespace

/// Returns zero, or an error number. A process can be in one sandbox only.
extern "C" [[gnu::visibility("default")]] int amp_regress_enter_sandbox(const char* variable) {
  if (const Settings* settings = current_settings()) {
    std::string_view entered = settings->text;
    std::string_view wanted = variable;
    return take_until('\n', entered) == take_until('\n', wanted) ? 0 : EBUSY;
  }
  if (!adopt_settings(variable)) return ENOENT;
  catch_raw_calls();
  return confine();
}

}  // namespace amp_regress::sandbox
