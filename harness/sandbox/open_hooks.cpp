// Hooks for the functions that open files. Those of libc that open a file themselves do not go
// through open(), so each needs its own hook.

#include <spawn.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/late_copies.h"
#include "harness/sandbox/redirect.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

bool takes_mode(int flags) { return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE; }

int flags_for(std::string_view mode) {
  mode = mode.substr(0, mode.find(','));
  const int exclusive = mode.find('x') == std::string_view::npos ? 0 : O_EXCL;
  if (mode.starts_with('w')) return O_WRONLY | O_CREAT | O_TRUNC | exclusive;
  if (mode.starts_with('a')) return O_WRONLY | O_CREAT | exclusive;
  return mode.find('+') == std::string_view::npos ? O_RDONLY : O_RDWR;
}

/// Lets libc fill in a redirected pattern, and copies the six letters that it chose.
template <typename Make>
int make_from_pattern(char* pattern, int suffix_size, Make make) {
  const std::size_t tail = 6 + static_cast<std::size_t>(std::max(suffix_size, 0));
  const std::size_t size = std::strlen(pattern);
  if (size < tail) return fail(EINVAL);
  return redirect(Use::create, pattern).then([&](const char* path) {
    std::string actual = path;
    const int result = make(actual.data());
    if (result >= 0) actual.copy(pattern + size - tail, tail, actual.size() - tail);
    return result;
  });
}

}  // namespace

HOOK(int, openat, int folder, const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if (const std::string late = path_to_open_late(path, folder, flags); !late.empty())
    return open_late(late, flags);
  return redirect_open(path, folder, flags).then([&](const char* actual) {
    return NEXT(openat)(folder, actual, flags, mode);
  });
}
HOOK_ALIAS(openat64, openat);

HOOK(int, open, const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = takes_mode(flags) ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return hook_openat(AT_FDCWD, path, flags, mode);
}
HOOK_ALIAS(open64, open);

// Programs that were built with _FORTIFY_SOURCE call these two.
HOOK(int, __open_2, const char* path, int flags) { return hook_open(path, flags, 0); }
HOOK_ALIAS(__open64_2, __open_2);

HOOK(int, __openat_2, int folder, const char* path, int flags) {
  return hook_openat(folder, path, flags, 0);
}
HOOK_ALIAS(__openat64_2, __openat_2);

HOOK(int, creat, const char* path, mode_t mode) {
  return hook_open(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}
HOOK_ALIAS(creat64, creat);

HOOK(FILE*, fopen, const char* path, const char* mode) {
  return redirect_open(path, AT_FDCWD, flags_for(mode)).then([&](const char* actual) {
    return NEXT(fopen)(actual, mode);
  });
}
HOOK_ALIAS(fopen64, fopen);

HOOK(FILE*, freopen, const char* path, const char* mode, FILE* stream) {
  // Without a path, the stream's own file is opened again in the new mode.
  const std::string own = descriptor_link(fileno(stream));
  if (path == nullptr && current_settings() != nullptr) path = own.c_str();
  return redirect_open(path, AT_FDCWD, flags_for(mode)).then([&](const char* actual) {
    return NEXT(freopen)(actual, mode, stream);
  });
}
HOOK_ALIAS(freopen64, freopen);

HOOK(int, mkostemps, char* pattern, int suffix_size, int flags) {
  return make_from_pattern(pattern, suffix_size, [&](char* actual) {
    return NEXT(mkostemps)(actual, suffix_size, flags);
  });
}
HOOK_ALIAS(mkostemps64, mkostemps);

HOOK(int, mkstemps, char* pattern, int suffix_size) {
  return hook_mkostemps(pattern, suffix_size, 0);
}
HOOK_ALIAS(mkstemps64, mkstemps);

HOOK(int, mkostemp, char* pattern, int flags) { return hook_mkostemps(pattern, 0, flags); }
HOOK_ALIAS(mkostemp64, mkostemp);

HOOK(int, mkstemp, char* pattern) { return hook_mkostemps(pattern, 0, 0); }
HOOK_ALIAS(mkstemp64, mkstemp);

HOOK(char*, mkdtemp, char* pattern) {
  const auto make = [](char* actual) { return NEXT(mkdtemp)(actual) == nullptr ? -1 : 0; };
  return make_from_pattern(pattern, 0, make) == 0 ? pattern : nullptr;
}

HOOK(FILE*, tmpfile, void) {
  if (current_settings() == nullptr) return NEXT(tmpfile)();
  std::string path = current_settings()->scratch + "/tmpfile-XXXXXX";
  const int descriptor = hook_mkstemp(path.data());
  if (descriptor < 0) return nullptr;
  kernel_call(SYS_unlinkat, AT_FDCWD, path.c_str(), 0);
  return fdopen(descriptor, "w+b");
}
HOOK_ALIAS(tmpfile64, tmpfile);

HOOK(int, posix_spawn_file_actions_addopen, posix_spawn_file_actions_t* actions, int descriptor,
     const char* path, int flags, mode_t mode) {
  const Redirected file = redirect_open(path, AT_FDCWD, flags);
  if (file.error() != 0) return file.error();
  return NEXT(posix_spawn_file_actions_addopen)(actions, descriptor, file.path(), flags, mode);
}

}  // namespace amp_regress::sandbox
