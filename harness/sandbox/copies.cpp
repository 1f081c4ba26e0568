#include "harness/sandbox/copies.h"

#include <linux/magic.h>
#include <sys/vfs.h>

#include <cstdio>
#include <vector>

#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

// This leaves the link valid, so a program that escapes the library can still read through it.
constexpr std::string_view placeholder_mark = "/.//././/.";
constexpr const char* unlisted_mark = "/.amp_regress_unlisted";

bool mounts_on_demand(const std::string& folder) {
  struct statfs system{};
  return error_of(SYS_statfs, folder.c_str(), &system) == 0 && system.f_type == AUTOFS_SUPER_MAGIC;
}

int build_folder(const std::string& origin, const std::string& copy) {
  std::vector<std::string> names;
  const int listing_error = list_folder(origin, names);
  if (listing_error != 0 && listing_error != EACCES) return listing_error;
  if (listing_error == EACCES || mounts_on_demand(origin)) names.emplace_back(unlisted_mark);
  if (const int error = error_of(SYS_mkdirat, AT_FDCWD, copy.c_str(), 0700)) return error;
  for (const std::string& name : names) {
    if (const int error = add_placeholder(origin + name, copy + name)) return error;
  }
  return 0;
}

int put_folder_in_place(const std::string& copy, const std::string& slot) {
  if (error_of(SYS_renameat2, AT_FDCWD, copy.c_str(), AT_FDCWD, slot.c_str(), RENAME_EXCHANGE) ==
      0) {
    return error_of(SYS_unlinkat, AT_FDCWD, copy.c_str(), 0);
  }
  // NFS cannot exchange two entries, so there the folder is absent for a moment.
  kernel_call(SYS_unlinkat, AT_FDCWD, slot.c_str(), 0);
  return error_of(SYS_renameat, AT_FDCWD, copy.c_str(), AT_FDCWD, slot.c_str());
}

}  // namespace

std::string origin_in(const std::string& target) {
  return target.starts_with(placeholder_mark) ? target.substr(placeholder_mark.size()) : "";
}

int add_placeholder(const std::string& origin, const std::string& slot) {
  // A symbolic link is as cheap to copy as a placeholder is to make.
  std::string target = link_target(origin);
  if (target.empty()) target = std::string(placeholder_mark) + origin;
  return error_of(SYS_symlinkat, target.c_str(), AT_FDCWD, slot.c_str());
}

std::string slot_of(const std::string& seen) {
  const Settings& settings = *current_settings();
  return is_within(seen, shared_memory) ? settings.memory_copies + seen.substr(shared_memory.size())
                                        : settings.copies + seen;
}

int plant_trees() {
  const Settings& settings = *current_settings();
  const CopyLock lock;
  add_placeholder(std::string(shared_memory), settings.memory_copies);
  if (exists(settings.copies)) return 0;
  const std::string copy = staging_path(settings.copies);
  if (const int error = build_folder("", copy)) return error;
  return error_of(SYS_renameat, AT_FDCWD, copy.c_str(), AT_FDCWD, settings.copies.c_str());
}

int copy_entry(const std::string& slot, Contents contents) {
  if (origin_in(link_target(slot)).empty()) return 0;
  const CopyLock lock;
  const std::string origin = origin_in(link_target(slot));
  if (origin.empty()) return 0;
  struct stat status{};
  if (const int error = status_of(origin, status)) return error;

  const std::string copy = staging_path(slot);
  if (S_ISDIR(status.st_mode)) {
    if (const int error = build_folder(origin, copy)) return error;
    // We have to be able to replace the placeholders in a folder, whoever owns the original.
    status.st_mode |= 0700;
    copy_attributes(status, copy);
    return put_folder_in_place(copy, slot);
  }
  if (!S_ISREG(status.st_mode)) return EPERM;
  const std::string stored = stored_path(origin, status);
  if (const int error = store_copy(origin, stored, contents)) return error;
  if (error_of(SYS_linkat, AT_FDCWD, stored.c_str(), AT_FDCWD, copy.c_str(), 0) != 0) {
    if (const int error = copy_file(stored, copy, contents)) return error;
  }
  return error_of(SYS_renameat, AT_FDCWD, copy.c_str(), AT_FDCWD, slot.c_str());
}

int copy_ancestors(const std::string& seen) {
  const std::string slot = slot_of(seen);
  std::size_t end =
      slot_of(is_within(seen, shared_memory) ? std::string(shared_memory) : "").size();
  for (end = slot.find('/', end); end != std::string::npos; end = slot.find('/', end + 1)) {
    const std::string folder = slot.substr(0, end);
    struct stat status{};
    if (status_of(folder, status) == 0 && S_ISDIR(status.st_mode)) continue;
    add_unlisted(folder);
    const std::string origin = origin_in(link_target(folder));
    if (status_of(origin.empty() ? folder : origin, status) != 0) return ENOENT;
    if (!S_ISDIR(status.st_mode)) return ENOTDIR;
    if (const int error = copy_entry(folder)) return error;
  }
  add_unlisted(slot);
  return 0;
}

int copy_folders(const std::string& slot, Files files) {
  const std::string origin = origin_in(link_target(slot));
  struct stat status{};
  if (status_of(origin.empty() ? slot : origin, status) != 0) return 0;
  if (!S_ISDIR(status.st_mode)) return files == Files::copy ? copy_entry(slot) : 0;
  // The scratch folder cannot be copied into itself.
  if (passes_through(origin)) return EBUSY;
  if (const int error = copy_entry(slot)) return error;
  std::vector<std::string> names;
  if (const int error = list_folder(slot, names)) return error;
  for (const std::string& name : names) {
    if (const int error = copy_folders(slot + name, files)) return error;
  }
  return 0;
}

bool add_unlisted(const std::string& slot) {
  const std::string folder = parent_of(slot);
  const std::string mark = origin_in(link_target(folder + unlisted_mark));
  if (mark.empty()) return false;
  const std::string origin = parent_of(mark) + slot.substr(folder.size());
  if (!exists(origin)) return false;
  const int error = add_placeholder(origin, slot);
  return error == 0 || error == EEXIST;
}

}  // namespace amp_regress::sandbox
