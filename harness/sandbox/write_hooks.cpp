// Hooks that make a late descriptor behave as if it were writable. Each tries the call first, so
// other descriptors pay nothing.

#include <sys/mman.h>
#include <sys/uio.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/idle_writes.h"
#include "harness/sandbox/late_copies.h"
#include "harness/sandbox/open_files.h"
#include "harness/sandbox/settings.h"

/// Defines a hook for a function that changes the file of its parameter `descriptor`.
#define WRITE_HOOK(Result, name, parameters, ...)                        \
  HOOK(Result, name, UNPACK parameters) {                                \
    return writing(descriptor, [&] { return NEXT(name)(__VA_ARGS__); }); \
  }

#define UNPACK(...) __VA_ARGS__

namespace amp_regress::sandbox {
namespace {

bool stands_in(int descriptor) { return is_late(descriptor) && current_settings() != nullptr; }

/// `is_idle` tells whether the call would leave the file as it is, and then returns `idle_result`.
template <typename Call, typename IsIdle>
auto writing(int descriptor, Call call, IsIdle is_idle, decltype(call()) idle_result) {
  const auto result = call();
  // ftruncate is the one that answers a read-only descriptor with EINVAL.
  if (result != -1 || (errno != EBADF && errno != EINVAL)) return result;
  if (stands_in(descriptor)) {
    if (is_idle()) return idle_result;
    if (const int error = copy_for_descriptor(descriptor)) return decltype(result){fail(error)};
  }
  // Even if it is not late now, it may have been until another thread replaced it.
  return SwapLock::is_on() ? call() : result;
}

template <typename Call>
auto writing(int descriptor, Call call) {
  return writing(descriptor, call, [] { return false; }, 0);
}

/// The kernel raises no signal when it is the one that stores to a read-only mapping.
template <typename Call>
ssize_t reading_into(void* buffer, Call call) {
  const ssize_t result = call();
  if (result >= 0 || errno != EFAULT) return result;
  return copy_for_address(buffer) ? call() : fail(EFAULT);
}

}  // namespace

HOOK(ssize_t, write, int descriptor, const void* data, size_t size) {
  const auto skip_if_idle = [&] {
    return is_idle_write(descriptor, {static_cast<const char*>(data), size},
                         kernel_call(SYS_lseek, descriptor, 0, SEEK_CUR)) &&
           kernel_call(SYS_lseek, descriptor, size, SEEK_CUR) >= 0;
  };
  return writing(
      descriptor, [&] { return NEXT(write)(descriptor, data, size); }, skip_if_idle,
      static_cast<ssize_t>(size));
}

HOOK(ssize_t, pwrite, int descriptor, const void* data, size_t size, off_t offset) {
  return writing(
      descriptor, [&] { return NEXT(pwrite)(descriptor, data, size, offset); },
      [&] { return is_idle_write(descriptor, {static_cast<const char*>(data), size}, offset); },
      static_cast<ssize_t>(size));
}
HOOK_ALIAS(pwrite64, pwrite);

HOOK(int, ftruncate, int descriptor, off_t size) {
  const auto has_size = [&] {
    struct stat status{};
    return status_of("", status, descriptor) == 0 && status.st_size == size;
  };
  return writing(descriptor, [&] { return NEXT(ftruncate)(descriptor, size); }, has_size, 0);
}
HOOK_ALIAS(ftruncate64, ftruncate);

WRITE_HOOK(ssize_t, writev, (int descriptor, const iovec* parts, int count), descriptor, parts,
           count)
WRITE_HOOK(ssize_t, pwritev, (int descriptor, const iovec* parts, int count, off_t offset),
           descriptor, parts, count, offset)
HOOK_ALIAS(pwritev64, pwritev);
WRITE_HOOK(ssize_t, pwritev2,
           (int descriptor, const iovec* parts, int count, off_t offset, int flags), descriptor,
           parts, count, offset, flags)
HOOK_ALIAS(pwritev64v2, pwritev2);
WRITE_HOOK(int, fallocate, (int descriptor, int mode, off_t offset, off_t size), descriptor, mode,
           offset, size)
HOOK_ALIAS(fallocate64, fallocate);
WRITE_HOOK(ssize_t, sendfile, (int descriptor, int from, off_t* offset, size_t size), descriptor,
           from, offset, size)
HOOK_ALIAS(sendfile64, sendfile);
WRITE_HOOK(ssize_t, copy_file_range,
           (int from, off_t* from_offset, int descriptor, off_t* offset, size_t size,
            unsigned flags),
           from, from_offset, descriptor, offset, size, flags)
WRITE_HOOK(ssize_t, splice,
           (int from, off_t* from_offset, int descriptor, off_t* offset, size_t size,
            unsigned flags),
           from, from_offset, descriptor, offset, size, flags)
WRITE_HOOK(int, lockf, (int descriptor, int command, off_t size), descriptor, command, size)
HOOK_ALIAS(lockf64, lockf);

HOOK(int, posix_fallocate, int descriptor, off_t offset, off_t size) {
  const int error = stands_in(descriptor) ? copy_for_descriptor(descriptor) : 0;
  return error != 0 ? error : NEXT(posix_fallocate)(descriptor, offset, size);
}
HOOK_ALIAS(posix_fallocate64, posix_fallocate);

// A lock for writing needs a writable descriptor, and is the sign that a write follows.
HOOK(int, fcntl, int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  const auto call = [&] { return NEXT(fcntl)(descriptor, command, argument); };
  if (command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK ||
      command == F_OFD_SETLKW) {
    const auto* range = static_cast<const struct flock*>(argument);
    if (command == F_SETLK && stands_in(descriptor) && is_idle_lock(descriptor, *range)) {
      struct flock other = *range;
      kernel_call(SYS_fcntl, descriptor, F_GETLK, &other);
      return other.l_type == F_UNLCK ? 0 : fail(EAGAIN);
    }
    return writing(descriptor, call);
  }
  const int result = call();
  return command == F_GETFL && result >= 0 && stands_in(descriptor) ? result | O_RDWR : result;
}
HOOK_ALIAS(fcntl64, fcntl);

// A stream's writes cannot be hooked.
HOOK(FILE*, fdopen, int descriptor, const char* mode) {
  if (std::strpbrk(mode, "wa+") != nullptr && stands_in(descriptor))
    copy_for_descriptor(descriptor);
  return NEXT(fdopen)(descriptor, mode);
}

HOOK(ssize_t, read, int descriptor, void* buffer, size_t size) {
  return reading_into(buffer, [&] { return NEXT(read)(descriptor, buffer, size); });
}
HOOK(ssize_t, pread, int descriptor, void* buffer, size_t size, off_t offset) {
  return reading_into(buffer, [&] { return NEXT(pread)(descriptor, buffer, size, offset); });
}
HOOK_ALIAS(pread64, pread);
HOOK(ssize_t, recv, int socket, void* buffer, size_t size, int flags) {
  return reading_into(buffer, [&] { return NEXT(recv)(socket, buffer, size, flags); });
}

// Allocators call these two as they start, when looking up libc's functions could lead back to
// them.
HOOK(void*, mmap, void* address, size_t size, int protection, int flags, int descriptor,
     off_t offset) {
  void* memory = map(address, size, protection, flags, descriptor, offset);
  if (memory != MAP_FAILED || errno != EACCES || !stands_in(descriptor)) return memory;
  return map_late(address, size, protection, flags, descriptor, offset);
}
HOOK_ALIAS(mmap64, mmap);

HOOK(int, munmap, void* address, size_t size) {
  const SwapLock lock;
  return static_cast<int>(kernel_call(SYS_munmap, address, size));
}

HOOK(int, close, int descriptor) {
  const SwapLock lock;
  return NEXT(close)(descriptor);
}

namespace {

// Signal handlers call these, and must not be the first to look them up.
[[gnu::constructor]] void look_up_early() {
  NEXT(write);
  NEXT(read);
  NEXT(close);
  NEXT(fcntl);
}

}  // namespace
}  // namespace amp_regress::sandbox
