// Hooks for starting programs and loading libraries, either of which the script may have written.

#include <spawn.h>

#include <cstring>
#include <vector>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/programs.h"
#include "harness/sandbox/raw_calls.h"
#include "harness/sandbox/redirect.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

std::string own_path() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&own_path), &library);
  return library.dli_fname;
}

/// The variables for a child, with those put back that keep it in the sandbox.
class ChildEnvironment {
 public:
  explicit ChildEnvironment(char* const* given) : given_(given) {
    if (current_settings() == nullptr) return;
    const std::string library = own_path();
    const std::string prefix = std::string(settings_variable) + "=";
    settings_ = prefix + current_settings()->text;
    preload_ = "LD_PRELOAD=" + library;
    for (; given != nullptr && *given != nullptr; ++given) {
      const std::string_view variable = *given;
      if (variable.starts_with("LD_PRELOAD=")) {
        preload_ = variable;
        if (variable.find(library) == std::string_view::npos) preload_ += ":" + library;
      } else if (!variable.starts_with(prefix)) {
        variables_.push_back(*given);
      }
    }
    variables_.push_back(settings_.data());
    variables_.push_back(preload_.data());
    variables_.push_back(nullptr);
  }

  char* const* get() const { return variables_.empty() ? given_ : variables_.data(); }

 private:
  char* const* given_;
  std::string settings_;
  std::string preload_;
  std::vector<char*> variables_;
};

/// A name without a slash is left for libc to search for.
Redirected redirect_unless_searched(const char* name) {
  const bool is_path = name != nullptr && std::strchr(name, '/') != nullptr;
  return is_path ? redirect_program(name) : Redirected(name);
}

[[gnu::noinline]] const char* library_path(const char* name) {
  const Redirected library = redirect_unless_searched(name);
  expect_new_code();
  // A failure is left to the loader, which expands $ORIGIN and sets the message of dlerror().
  if (library.error() != 0 || library.path() == name) return name;
  thread_local std::array<char, PATH_MAX> path;
  path[std::string_view(library.path()).copy(path.data(), path.size() - 1)] = '\0';
  return path.data();
}

}  // namespace

HOOK(int, execve, const char* path, char* const* arguments, char* const* variables) {
  const Launch launch(path, arguments, Search::no);
  if (launch.error() != 0) return fail(launch.error());
  return NEXT(execve)(launch.path(), launch.arguments(), ChildEnvironment(variables).get());
}
HOOK(int, execv, const char* path, char* const* arguments) {
  return hook_execve(path, arguments, environ);
}

HOOK(int, execvpe, const char* name, char* const* arguments, char* const* variables) {
  const Launch launch(name, arguments, Search::in_path);
  if (launch.error() != 0) return fail(launch.error());
  return NEXT(execvpe)(launch.path(), launch.arguments(), ChildEnvironment(variables).get());
}
HOOK(int, execvp, const char* name, char* const* arguments) {
  return hook_execvpe(name, arguments, environ);
}

HOOK(int, fexecve, int descriptor, char* const* arguments, char* const* variables) {
  return NEXT(fexecve)(descriptor, arguments, ChildEnvironment(variables).get());
}

HOOK(int, posix_spawn, pid_t* child, const char* path, const posix_spawn_file_actions_t* actions,
     const posix_spawnattr_t* attributes, char* const* arguments, char* const* variables) {
  const Launch program(path, arguments, Search::no);
  if (program.error() != 0) return program.error();
  return NEXT(posix_spawn)(child, program.path(), actions, attributes, program.arguments(),
                           ChildEnvironment(variables).get());
}

HOOK(int, posix_spawnp, pid_t* child, const char* name, const posix_spawn_file_actions_t* actions,
     const posix_spawnattr_t* attributes, char* const* arguments, char* const* variables) {
  const Launch program(name, arguments, Search::in_path);
  if (program.error() != 0) return program.error();
  return NEXT(posix_spawnp)(child, program.path(), actions, attributes, program.arguments(),
                            ChildEnvironment(variables).get());
}

// The loader searches the RUNPATH of whichever library it is to return to, so this must end in a
// tail call.
HOOK(void*, dlopen, const char* name, int flags) { return NEXT(dlopen)(library_path(name), flags); }

}  // namespace amp_regress::sandbox
