// Hooks for named shared memory and semaphores. They are files in /dev/shm, which libc opens
// without going through open().

#include <semaphore.h>
#include <sys/mman.h>

#include <cstdarg>
#include <cstdlib>

#include "harness/sandbox/hook.h"
#include "harness/sandbox/kernel.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

/// Returns nothing, which no call finds, for a name that libc would refuse.
std::string memory_path(std::string_view prefix, std::string_view name) {
  while (name.starts_with('/')) name.remove_prefix(1);
  if (name.empty() || name.find('/') != std::string_view::npos) return "";
  return std::string(shared_memory).append("/").append(prefix).append(name);
}

sem_t* map_semaphore(int descriptor) {
  if (descriptor < 0) return SEM_FAILED;
  void* memory = mmap(nullptr, sizeof(sem_t), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  return memory == MAP_FAILED ? SEM_FAILED : static_cast<sem_t*>(memory);
}

/// The file gets its name only when it is complete, since another process may be waiting for it.
sem_t* create_semaphore(const std::string& path, mode_t mode, unsigned value) {
  sem_t initial{};
  if (sem_init(&initial, 1, value) != 0) return SEM_FAILED;
  std::string draft = memory_path("sem.", "XXXXXX");
  const OpenFile file(mkostemp(draft.data(), O_CLOEXEC));
  if (file.get() < 0) return SEM_FAILED;
  const bool is_made = write(file.get(), &initial, sizeof(initial)) > 0 &&
                       fchmod(file.get(), mode) == 0 && link(draft.c_str(), path.c_str()) == 0;
  const int error = errno;
  unlink(draft.c_str());
  errno = error;
  return is_made ? map_semaphore(file.get()) : SEM_FAILED;
}

}  // namespace

HOOK(int, shm_open, const char* name, int flags, mode_t mode) {
  if (current_settings() == nullptr) return NEXT(shm_open)(name, flags, mode);
  const std::string path = memory_path("", name);
  return path.empty() ? fail(EINVAL) : open(path.c_str(), flags | O_NOFOLLOW | O_CLOEXEC, mode);
}

HOOK(int, shm_unlink, const char* name) {
  if (current_settings() == nullptr) return NEXT(shm_unlink)(name);
  return unlink(memory_path("", name).c_str());
}

HOOK(sem_t*, sem_open, const char* name, int flags, ...) {
  const bool creates = (flags & O_CREAT) != 0;
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  const unsigned value = creates ? va_arg(rest, unsigned) : 0;
  va_end(rest);
  if (!has_private_files()) return NEXT(sem_open)(name, flags, mode, value);
  const std::string path = memory_path("sem.", name);
  if (creates) {
    sem_t* made = create_semaphore(path, mode, value);
    if (made != SEM_FAILED || errno != EEXIST || (flags & O_EXCL) != 0) return made;
  }
  return map_semaphore(OpenFile(open(path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC)).get());
}

HOOK(int, sem_close, sem_t* semaphore) {
  // libc knows only the semaphores that were opened before the process entered the sandbox.
  const int result = NEXT(sem_close)(semaphore);
  return result != 0 && has_private_files() ? munmap(semaphore, sizeof(sem_t)) : result;
}

HOOK(int, sem_unlink, const char* name) {
  return has_private_files() ? unlink(memory_path("sem.", name).c_str()) : NEXT(sem_unlink)(name);
}

}  // namespace amp_regress::sandbox
