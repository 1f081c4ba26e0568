// Hooks for listing folders and for the working directory.

#include <dirent.h>
#include <glob.h>
#include <spawn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "harness/sandbox/copies.h"
#include "harness/sandbox/hook.h"
#include "harness/sandbox/redirect.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

/// Makes a placeholder look like its original, and returns whether the entry should be listed.
bool present(int folder, dirent& entry) {
  const std::string name = entry.d_name;
  // A script that empties /tmp or /dev/shm must not find the sandboxes there.
  if (name.starts_with(own_folder_prefix)) return false;
  if (!has_private_files() || name == "." || name == "..") return true;
  if (entry.d_type == DT_LNK || entry.d_type == DT_UNKNOWN) {
    if (const std::string origin = origin_in(link_target(name, folder)); !origin.empty()) {
      struct stat status{};
      if (status_of(origin, status) == ENOENT) return false;
      entry.d_type = IFTODT(status.st_mode);
      entry.d_ino = status.st_ino;
      return true;
    }
  }
  return true;
}

/// Points a descriptor of a real folder at the copy, if one has been made since it was opened.
void catch_up(int descriptor) {
  const std::string actual = actual_path_of(descriptor);
  if (actual.empty() || passes_through(actual)) return;
  const Place place = locate(AT_FDCWD, actual.c_str(), LastLink::keep);
  if (place.layer != Layer::copied || place.type != S_IFDIR) return;
  const OpenFile copy(place.actual, O_RDONLY | O_DIRECTORY);
  const bool closes = (fcntl(descriptor, F_GETFD) & FD_CLOEXEC) != 0;
  dup3(copy.get(), descriptor, closes ? O_CLOEXEC : 0);
}

}  // namespace

HOOK(DIR*, opendir, const char* path) {
  return redirect(Use::read, path).then([](const char* actual) { return NEXT(opendir)(actual); });
}

HOOK(DIR*, fdopendir, int descriptor) {
  if (has_private_files()) catch_up(descriptor);
  return NEXT(fdopendir)(descriptor);
}

HOOK(dirent*, readdir, DIR* folder) {
  // Callers tell the end of a listing from a failure by whether errno has changed.
  const int error_before = errno;
  while (dirent* entry = NEXT(readdir)(folder)) {
    const bool is_listed = current_settings() == nullptr || present(dirfd(folder), *entry);
    errno = error_before;
    if (is_listed) return entry;
  }
  return nullptr;
}
HOOK_ALIAS(readdir64, readdir);

HOOK(int, scandir, const char* path, dirent*** entries, void* filter, void* order) {
  return redirect(Use::read, path).then([&](const char* actual) {
    const int count = NEXT(scandir)(actual, entries, filter, order);
    if (count < 0 || !has_private_files()) return count;
    const OpenFile folder(actual, O_PATH);
    int kept = 0;
    for (int i = 0; i < count; ++i) {
      dirent* entry = (*entries)[i];
      if (present(folder.get(), *entry)) {
        (*entries)[kept++] = entry;
      } else {
        std::free(entry);
      }
    }
    return kept;
  });
}
HOOK_ALIAS(scandir64, scandir);

// libc's own search would see only the real folders, but it can be given functions to use.
HOOK(int, glob, const char* pattern, int flags, void* on_error, glob_t* found) {
  if (has_private_files() && found != nullptr && (flags & GLOB_ALTDIRFUNC) == 0) {
    flags |= GLOB_ALTDIRFUNC;
    found->gl_opendir = [](const char* path) -> void* { return hook_opendir(path); };
    found->gl_readdir = [](void* folder) { return hook_readdir(static_cast<DIR*>(folder)); };
    found->gl_closedir = [](void* folder) { closedir(static_cast<DIR*>(folder)); };
    found->gl_stat = stat;
    found->gl_lstat = lstat;
  }
  return NEXT(glob)(pattern, flags, on_error, found);
}
HOOK_ALIAS(glob64, glob);

HOOK(int, chdir, const char* path) {
  return redirect(Use::read, path).then([](const char* actual) { return NEXT(chdir)(actual); });
}

HOOK(int, posix_spawn_file_actions_addchdir_np, posix_spawn_file_actions_t* actions,
     const char* path) {
  const Redirected folder = redirect(Use::read, path);
  if (folder.error() != 0) return folder.error();
  return NEXT(posix_spawn_file_actions_addchdir_np)(actions, folder.path());
}

HOOK(char*, getcwd, char* buffer, size_t size) {
  const std::string actual = !has_private_files() ? "" : actual_path_of(AT_FDCWD);
  if (actual.empty()) return NEXT(getcwd)(buffer, size);
  const std::string seen = as_seen(actual);
  if (seen.size() >= size && (buffer != nullptr || size != 0)) {
    errno = ERANGE;
    return nullptr;
  }
  if (buffer == nullptr) buffer = static_cast<char*>(std::malloc(std::max(size, seen.size() + 1)));
  if (buffer != nullptr) std::memcpy(buffer, seen.c_str(), seen.size() + 1);
  return buffer;
}
HOOK(char*, __getcwd_chk, char* buffer, size_t size, size_t room) {
  return hook_getcwd(buffer, std::min(size, room));
}
HOOK(char*, get_current_dir_name, void) {
  return !has_private_files() ? NEXT(get_current_dir_name)() : hook_getcwd(nullptr, 0);
}

}  // namespace amp_regress::sandbox
