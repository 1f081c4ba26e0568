// Hooks for the functions that ask about a path and change nothing.

#include <sys/sysmacros.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/redirect.h"
#include "harness/sandbox/settings.h"
#include "harness/sandbox/store.h"

/// Defines a hook whose `path` is redirected and whose other arguments are passed on.
#define READ_HOOK(Result, name, flags, parameters, ...)                              \
  HOOK(Result, name, const char* path, UNPACK parameters) {                          \
    return redirect(Use::read, path, AT_FDCWD, flags).then([&](const char* actual) { \
      return NEXT(name)(actual, __VA_ARGS__);                                        \
    });                                                                              \
  }

#define UNPACK(...) __VA_ARGS__

namespace amp_regress::sandbox {
namespace {

template <typename Count>
void identify(int folder, const char* actual, mode_t mode, dev_t& device, ino_t& inode,
              Count& links) {
  if (!has_private_files()) return;
  const int error = errno;
  const bool has_path = actual != nullptr && *actual != '\0';
  if (S_ISDIR(mode)) restore_identity(has_path ? actual : actual_path_of(folder), device, inode);
  // The store's own link to a copy does not count.
  if (S_ISREG(mode) && (!has_path || is_in_scratch(actual)) &&
      restore_file_identity(device, inode) && links > 1)
    --links;
  errno = error;
}

}  // namespace

// Before 2.33, glibc has the stat functions only under the names with an x, and later it hides
// those names from dlsym. On x86-64 all of them are this one system call.
HOOK(int, fstatat, int folder, const char* path, struct stat* status, int flags) {
  return redirect(Use::read, path, folder, flags).then([&](const char* actual) {
    if (kernel_call(SYS_newfstatat, folder, actual, status, flags) != 0) return -1;
    identify(folder, actual, status->st_mode, status->st_dev, status->st_ino, status->st_nlink);
    return 0;
  });
}
HOOK_ALIAS(fstatat64, fstatat);

HOOK(int, stat, const char* path, struct stat* status) {
  return hook_fstatat(AT_FDCWD, path, status, 0);
}
HOOK_ALIAS(stat64, stat);

HOOK(int, lstat, const char* path, struct stat* status) {
  return hook_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
HOOK_ALIAS(lstat64, lstat);

HOOK(int, fstat, int descriptor, struct stat* status) {
  return descriptor < 0 ? fail(EBADF) : hook_fstatat(descriptor, "", status, AT_EMPTY_PATH);
}
HOOK_ALIAS(fstat64, fstat);

HOOK(int, __fxstatat, int, int folder, const char* path, struct stat* status, int flags) {
  return hook_fstatat(folder, path, status, flags);
}
HOOK_ALIAS(__fxstatat64, __fxstatat);

HOOK(int, __xstat, int, const char* path, struct stat* status) { return hook_stat(path, status); }
HOOK_ALIAS(__xstat64, __xstat);

HOOK(int, __lxstat, int, const char* path, struct stat* status) { return hook_lstat(path, status); }
HOOK_ALIAS(__lxstat64, __lxstat);

HOOK(int, __fxstat, int, int descriptor, struct stat* status) {
  return hook_fstat(descriptor, status);
}
HOOK_ALIAS(__fxstat64, __fxstat);

HOOK(int, statx, int folder, const char* path, int flags, unsigned mask, struct statx* status) {
  return redirect(Use::read, path, folder, flags).then([&](const char* actual) {
    if (NEXT(statx)(folder, actual, flags, mask, status) != 0) return -1;
    dev_t device = makedev(status->stx_dev_major, status->stx_dev_minor);
    ino_t inode = status->stx_ino;
    identify(folder, actual, status->stx_mode, device, inode, status->stx_nlink);
    status->stx_dev_major = major(device);
    status->stx_dev_minor = minor(device);
    status->stx_ino = inode;
    return 0;
  });
}

HOOK(int, faccessat, int folder, const char* path, int mode, int flags) {
  return redirect(Use::read, path, folder, flags).then([&](const char* actual) {
    return NEXT(faccessat)(folder, actual, mode, flags);
  });
}
READ_HOOK(int, access, 0, (int mode), mode)
READ_HOOK(int, euidaccess, 0, (int mode), mode)
HOOK_ALIAS(eaccess, euidaccess);

READ_HOOK(int, statfs, 0, (void* status), status)
HOOK_ALIAS(statfs64, statfs);
READ_HOOK(int, statvfs, 0, (void* status), status)
HOOK_ALIAS(statvfs64, statvfs);
READ_HOOK(long, pathconf, 0, (int key), key)

READ_HOOK(ssize_t, getxattr, 0, (const char* key, void* value, size_t size), key, value, size)
READ_HOOK(ssize_t, lgetxattr, AT_SYMLINK_NOFOLLOW, (const char* key, void* value, size_t size), key,
          value, size)
READ_HOOK(ssize_t, listxattr, 0, (char* keys, size_t size), keys, size)
READ_HOOK(ssize_t, llistxattr, AT_SYMLINK_NOFOLLOW, (char* keys, size_t size), keys, size)

HOOK(int, inotify_add_watch, int watcher, const char* path, std::uint32_t events) {
  return redirect(Use::read, path).then([&](const char* actual) {
    return NEXT(inotify_add_watch)(watcher, actual, events);
  });
}

HOOK(ssize_t, readlinkat, int folder, const char* path, char* buffer, size_t size) {
  // jemalloc reads this link while it starts, when it cannot yet allocate for us.
  if (!has_private_files() || std::strcmp(path, "/etc/malloc.conf") == 0) {
    return NEXT(readlinkat)(folder, path, buffer, size);
  }
  return redirect(Use::read, path, folder, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)
      .then([&](const char* actual) -> ssize_t {
        const std::string target = link_target(actual, folder);
        // The links in /proc hold the kernel's paths.
        return target.empty() ? -1 : static_cast<ssize_t>(as_seen(target).copy(buffer, size));
      });
}
HOOK(ssize_t, readlink, const char* path, char* buffer, size_t size) {
  return hook_readlinkat(AT_FDCWD, path, buffer, size);
}
HOOK(ssize_t, __readlink_chk, const char* path, char* buffer, size_t size, size_t room) {
  return hook_readlinkat(AT_FDCWD, path, buffer, std::min(size, room));
}

HOOK(char*, realpath, const char* path, char* buffer) {
  return redirect(Use::read, path).then([&](const char* actual) {
    // Before glibc 2.36, dlsym finds an older version, which cannot allocate the buffer.
    const auto next =
        reinterpret_cast<decltype(&hook_realpath)>(dlvsym(RTLD_NEXT, "realpath", "GLIBC_2.3"));
    char* resolved = next(actual, buffer);
    if (resolved != nullptr && has_private_files()) {
      // The path that the script sees is never the longer one.
      const std::string seen = as_seen(resolved);
      std::memcpy(resolved, seen.c_str(), seen.size() + 1);
    }
    return resolved;
  });
}
HOOK(char*, __realpath_chk, const char* path, char* buffer, size_t) {
  return hook_realpath(path, buffer);
}
HOOK(char*, canonicalize_file_name, const char* path) { return hook_realpath(path, nullptr); }

}  // namespace amp_regress::sandbox
