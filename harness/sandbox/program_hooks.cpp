// Hooks for starting programs and loading libraries, either of which the script may have written.

#include <spawn.h>

#include <cstring>
#include <vector>

#include "harness/sandbox/follow.h"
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

/// The variables for a child, with those put back that keep it followed and in the sandbox. A shell
/// script may well set PYTHONPATH, and `env -i` drops them all.
class ChildEnvironment {
 public:
  explicit ChildEnvironment(char* const* given) : given_(given) {
    if (current_settings() == nullptr && mailbox() == nullptr) return;
    for (; given != nullptr && *given != nullptr; ++given) variables_.push_back(*given);
    const std::string library = own_path();
    const std::string preloads = take("LD_PRELOAD");
    const bool has_library = preloads.find(library) != std::string::npos;
    put(0, "LD_PRELOAD", has_library ? preloads : joined(preloads, library));
    if (current_settings() != nullptr) {
      take(settings_variable);
      put(1, settings_variable, current_settings()->text);
    }
    if (mailbox() != nullptr) {
      take(mailbox_variable);
      put(2, mailbox_variable, mailbox());
      const std::string site = std::string(mailbox()) + "/site";
      const std::string paths = take("PYTHONPATH");
      put(3, "PYTHONPATH", paths.starts_with(site) ? paths : joined(site, paths));
    }
    variables_.push_back(nullptr);
  }

  char* const* get() const { return variables_.empty() ? given_ : variables_.data(); }

 private:
  static std::string joined(const std::string& first, const std::string& second) {
    return first.empty() || second.empty() ? first + second : first + ":" + second;
  }

  /// Removes a variable, and returns its value.
  std::string take(const std::string& name) {
    std::string value;
    std::erase_if(variables_, [&](std::string_view variable) {
      const bool is_it = variable.starts_with(name + "=");
      if (is_it) value = variable.substr(name.size() + 1);
      return is_it;
    });
    return value;
  }

  void put(std::size_t slot, const std::string& name, const std::string& value) {
    own_.at(slot) = name + "=" + value;
    variables_.push_back(own_.at(slot).data());
  }

  char* const* given_;
  std::array<std::string, 4> own_;
  std::vector<char*> variables_;
};

/// A name without a slash is left for libc to search for.
Redirected redirect_unless_searched(const char* name) {
  const bool is_path = name != nullptr && std::strchr(name, '/') != nullptr;
  return is_path ? redirect_program(name) : Redirected(name);
}

[[gnu::noinline]] const char* library_path(const char* name) {
  note_library(name);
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
  if (const int error = refusal_to_start(path, arguments)) return fail(error);
  const Launch launch(path, arguments, Search::no);
  if (launch.error() != 0) return fail(launch.error());
  return NEXT(execve)(launch.path(), launch.arguments(), ChildEnvironment(variables).get());
}
HOOK(int, execv, const char* path, char* const* arguments) {
  return hook_execve(path, arguments, environ);
}

HOOK(int, execvpe, const char* name, char* const* arguments, char* const* variables) {
  if (const int error = refusal_to_start(name, arguments)) return fail(error);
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
  if (const int error = refusal_to_start(path, arguments)) return error;
  const Launch program(path, arguments, Search::no);
  if (program.error() != 0) return program.error();
  return NEXT(posix_spawn)(child, program.path(), actions, attributes, program.arguments(),
                           ChildEnvironment(variables).get());
}

HOOK(int, posix_spawnp, pid_t* child, const char* name, const posix_spawn_file_actions_t* actions,
     const posix_spawnattr_t* attributes, char* const* arguments, char* const* variables) {
  if (const int error = refusal_to_start(name, arguments)) return error;
  const Launch program(name, arguments, Search::in_path);
  if (program.error() != 0) return program.error();
  return NEXT(posix_spawnp)(child, program.path(), actions, attributes, program.arguments(),
                            ChildEnvironment(variables).get());
}

// The loader searches the RUNPATH of whichever library it is to return to, so this must end in a
// tail call.
HOOK(void*, dlopen, const char* name, int flags) { return NEXT(dlopen)(library_path(name), flags); }

}  // namespace amp_regress::sandbox
