// Hooks for the functions that make, rename or remove an entry, or change its attributes.

#include <sys/time.h>
#include <utime.h>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/redirect.h"

/// Defines a hook whose `path` is redirected and whose other arguments are passed on.
#define PATH_HOOK(name, use, flags, parameters, ...)                                \
  HOOK(int, name, const char* path, UNPACK parameters) {                            \
    return redirect(Use::use, path, AT_FDCWD, flags).then([&](const char* actual) { \
      return NEXT(name)(actual, __VA_ARGS__);                                       \
    });                                                                             \
  }

/// Defines a hook that leaves a real file alone, and calls `by_path` for its copy.
#define DESCRIPTOR_HOOK(name, by_path, parameters, ...)                               \
  HOOK(int, name, int descriptor, UNPACK parameters) {                                \
    return redirect_descriptor(descriptor).then([&](const char* copy) {               \
      return copy ? by_path(copy, __VA_ARGS__) : NEXT(name)(descriptor, __VA_ARGS__); \
    });                                                                               \
  }

#define UNPACK(...) __VA_ARGS__

namespace amp_regress::sandbox {

HOOK(int, mkdirat, int folder, const char* path, mode_t mode) {
  return redirect(Use::create, path, folder).then([&](const char* actual) {
    return NEXT(mkdirat)(folder, actual, mode);
  });
}
PATH_HOOK(mkdir, create, 0, (mode_t mode), mode)

// Before 2.33, glibc has this function only under the names with an x.
HOOK(int, mknodat, int folder, const char* path, mode_t mode, dev_t device) {
  return redirect(Use::create, path, folder).then([&](const char* actual) {
    return static_cast<int>(kernel_call(SYS_mknodat, folder, actual, mode, device));
  });
}
HOOK(int, mknod, const char* path, mode_t mode, dev_t device) {
  return hook_mknodat(AT_FDCWD, path, mode, device);
}
HOOK(int, __xmknodat, int, int folder, const char* path, mode_t mode, const dev_t* device) {
  return hook_mknodat(folder, path, mode, *device);
}
HOOK(int, __xmknod, int, const char* path, mode_t mode, const dev_t* device) {
  return hook_mknodat(AT_FDCWD, path, mode, *device);
}
HOOK(int, mkfifoat, int folder, const char* path, mode_t mode) {
  return hook_mknodat(folder, path, mode | S_IFIFO, 0);
}
PATH_HOOK(mkfifo, create, 0, (mode_t mode), mode)

HOOK(int, symlinkat, const char* target, int folder, const char* path) {
  return redirect(Use::create, path, folder).then([&](const char* actual) {
    return NEXT(symlinkat)(target, folder, actual);
  });
}
HOOK(int, symlink, const char* target, const char* path) {
  return hook_symlinkat(target, AT_FDCWD, path);
}

HOOK(int, linkat, int from_folder, const char* from, int to_folder, const char* to, int flags) {
  const int lookup = (flags & AT_SYMLINK_FOLLOW) != 0 ? flags : flags | AT_SYMLINK_NOFOLLOW;
  return redirect(Use::change_attributes, from, from_folder, lookup).then([&](const char* source) {
    return redirect(Use::create, to, to_folder).then([&](const char* destination) {
      return NEXT(linkat)(from_folder, source, to_folder, destination, flags);
    });
  });
}
HOOK(int, link, const char* from, const char* to) {
  return hook_linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}

HOOK(int, unlinkat, int folder, const char* path, int flags) {
  const Use use = (flags & AT_REMOVEDIR) != 0 ? Use::remove_folder : Use::unlink;
  return redirect(use, path, folder).then([&](const char* actual) {
    return NEXT(unlinkat)(folder, actual, flags);
  });
}
HOOK(int, unlink, const char* path) { return hook_unlinkat(AT_FDCWD, path, 0); }
HOOK(int, rmdir, const char* path) { return hook_unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
HOOK(int, remove, const char* path) {
  const int result = hook_unlink(path);
  return result != 0 && errno == EISDIR ? hook_rmdir(path) : result;
}

HOOK(int, renameat2, int from_folder, const char* from, int to_folder, const char* to,
     unsigned flags) {
  const RedirectedPair pair = redirect_rename(from_folder, from, to_folder, to, flags);
  return pair.from.then([&](const char* source) {
    return pair.to.then([&](const char* destination) {
      return NEXT(renameat2)(from_folder, source, to_folder, destination, flags);
    });
  });
}
HOOK(int, renameat, int from_folder, const char* from, int to_folder, const char* to) {
  return hook_renameat2(from_folder, from, to_folder, to, 0);
}
HOOK(int, rename, const char* from, const char* to) {
  return hook_renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

HOOK(int, truncate, const char* path, off_t size) {
  return redirect_open(path, AT_FDCWD, size == 0 ? O_WRONLY | O_TRUNC : O_WRONLY)
      .then([&](const char* actual) { return NEXT(truncate)(actual, size); });
}
HOOK_ALIAS(truncate64, truncate);

HOOK(int, fchmodat, int folder, const char* path, mode_t mode, int flags) {
  return redirect(Use::change_attributes, path, folder, flags).then([&](const char* actual) {
    return NEXT(fchmodat)(folder, actual, mode, flags);
  });
}
PATH_HOOK(chmod, change_attributes, 0, (mode_t mode), mode)
PATH_HOOK(lchmod, change_attributes, AT_SYMLINK_NOFOLLOW, (mode_t mode), mode)
DESCRIPTOR_HOOK(fchmod, hook_chmod, (mode_t mode), mode)

HOOK(int, fchownat, int folder, const char* path, uid_t user, gid_t group, int flags) {
  return redirect(Use::change_attributes, path, folder, flags).then([&](const char* actual) {
    return NEXT(fchownat)(folder, actual, user, group, flags);
  });
}
PATH_HOOK(chown, change_attributes, 0, (uid_t user, gid_t group), user, group)
PATH_HOOK(lchown, change_attributes, AT_SYMLINK_NOFOLLOW, (uid_t user, gid_t group), user, group)
DESCRIPTOR_HOOK(fchown, hook_chown, (uid_t user, gid_t group), user, group)

HOOK(int, utimensat, int folder, const char* path, const timespec* times, int flags) {
  return redirect(Use::change_attributes, path, folder, flags).then([&](const char* actual) {
    return NEXT(utimensat)(folder, actual, times, flags);
  });
}
HOOK(int, futimens, int descriptor, const timespec* times) {
  return redirect_descriptor(descriptor).then([&](const char* copy) {
    return copy ? hook_utimensat(AT_FDCWD, copy, times, 0) : NEXT(futimens)(descriptor, times);
  });
}
PATH_HOOK(utime, change_attributes, 0, (const utimbuf* times), times)
PATH_HOOK(utimes, change_attributes, 0, (const timeval* times), times)
PATH_HOOK(lutimes, change_attributes, AT_SYMLINK_NOFOLLOW, (const timeval* times), times)
DESCRIPTOR_HOOK(futimes, hook_utimes, (const timeval* times), times)
HOOK(int, futimesat, int folder, const char* path, const timeval* times) {
  if (path == nullptr) return hook_futimes(folder, times);
  return redirect(Use::change_attributes, path, folder).then([&](const char* actual) {
    return NEXT(futimesat)(folder, actual, times);
  });
}

PATH_HOOK(setxattr, change_attributes, 0,
          (const char* key, const void* value, size_t size, int flags), key, value, size, flags)
PATH_HOOK(lsetxattr, change_attributes, AT_SYMLINK_NOFOLLOW,
          (const char* key, const void* value, size_t size, int flags), key, value, size, flags)
DESCRIPTOR_HOOK(fsetxattr, hook_setxattr,
                (const char* key, const void* value, size_t size, int flags), key, value, size,
                flags)
PATH_HOOK(removexattr, change_attributes, 0, (const char* key), key)
PATH_HOOK(lremovexattr, change_attributes, AT_SYMLINK_NOFOLLOW, (const char* key), key)
DESCRIPTOR_HOOK(fremovexattr, hook_removexattr, (const char* key), key)

}  // namespace amp_regress::sandbox
