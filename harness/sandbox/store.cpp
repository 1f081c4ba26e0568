#include "harness/sandbox/store.h"

#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <ctime>

#include "harness/sandbox/journal.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

std::string identity_text(dev_t device, ino_t inode) {
  return std::to_string(device) + "-" + std::to_string(inode);
}

std::string identity_note(dev_t device, ino_t inode) {
  return current_settings()->scratch + "/identities/" + identity_text(device, inode);
}

int copy_range(int from, int to, off_t offset, off_t limit) {
  if (const int error = error_of(SYS_lseek, to, offset, SEEK_SET)) return error;
  while (offset < limit) {
    const long size = kernel_call(SYS_sendfile, to, from, &offset, limit - offset);
    if (size == 0) break;
    if (size < 0 && errno != EINTR) return errno;
  }
  return 0;
}

int copy_data(int from, int to, off_t size) {
  if (error_of(SYS_ioctl, to, FICLONE, from) == 0) return 0;
  for (off_t end = 0; end < size;) {
    const off_t start = kernel_call(SYS_lseek, from, end, SEEK_DATA);
    if (start < 0 && errno == ENXIO) break;
    // Some file systems cannot tell where their holes are.
    if (start < 0) return copy_range(from, to, end, size);
    end = kernel_call(SYS_lseek, from, start, SEEK_HOLE);
    if (end <= start) end = size;
    if (const int error = copy_range(from, to, start, end)) return error;
  }
  return error_of(SYS_ftruncate, to, size);
}

}  // namespace

CopyLock::CopyLock() : file_(current_settings()->scratch + "/lock", O_RDWR | O_CREAT) {
  int error = EINTR;
  while (error == EINTR) error = error_of(SYS_flock, file_.get(), LOCK_EX);
  if (error != 0) record("no_locks");
}

// Closing would not be enough if another thread has forked in the meantime.
CopyLock::~CopyLock() { kernel_call(SYS_flock, file_.get(), LOCK_UN); }

std::string staging_path(const std::string& target) {
  const Settings& settings = *current_settings();
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (is_within(target, settings.memory) ? settings.memory : settings.scratch) + "/staging-" +
         std::to_string(now.tv_sec) + "-" + std::to_string(now.tv_nsec);
}

std::string stored_path(const std::string& origin, const struct stat& status) {
  const Settings& settings = *current_settings();
  // The time tells a file from a later one that was given the same inode.
  return (is_within(origin, shared_memory) ? settings.memory : settings.scratch) + "/files/" +
         identity_text(status.st_dev, status.st_ino) + "-" + std::to_string(status.st_mtim.tv_sec) +
         "-" + std::to_string(status.st_mtim.tv_nsec);
}

int store_copy(const std::string& origin, const std::string& stored, Contents contents) {
  if (exists(stored)) return 0;
  const std::string copy = staging_path(stored);
  if (const int error = copy_file(origin, copy, contents)) return error;
  struct stat status{};
  status_of(copy, status);
  kernel_call(SYS_symlinkat, stored.substr(stored.rfind('/') + 1).c_str(), AT_FDCWD,
              identity_note(status.st_dev, status.st_ino).c_str());
  return error_of(SYS_renameat, AT_FDCWD, copy.c_str(), AT_FDCWD, stored.c_str());
}

int copy_file(const std::string& origin, const std::string& copy, Contents contents) {
  const OpenFile from(origin, contents == Contents::keep ? O_RDONLY : O_PATH);
  if (from.get() < 0) return errno;
  const OpenFile to(copy, O_WRONLY | O_CREAT | O_EXCL);
  if (to.get() < 0) return errno;
  struct stat status{};
  status_of("", status, from.get());
  if (contents == Contents::keep) {
    if (const int error = copy_data(from.get(), to.get(), status.st_size)) {
      kernel_call(SYS_unlinkat, AT_FDCWD, copy.c_str(), 0);
      if ((error == ENOSPC || error == EDQUOT) && has_private_files()) record("no_room", origin);
      return error;
    }
  }
  copy_attributes(status, copy);
  return 0;
}

void copy_attributes(const struct stat& original, const std::string& copy) {
  kernel_call(SYS_fchmodat, AT_FDCWD, copy.c_str(), original.st_mode & 07777);
  const std::array times{original.st_atim, original.st_mtim};
  kernel_call(SYS_utimensat, AT_FDCWD, copy.c_str(), times.data(), 0);
}

bool restore_file_identity(dev_t& device, ino_t& inode) {
  const std::string note = link_target(identity_note(device, inode));
  if (note.empty()) return false;
  std::string_view rest = note;
  device = number_in(take_until('-', rest));
  inode = number_in(rest);
  return true;
}

}  // namespace amp_regress::sandbox
