#include "harness/sandbox/found.h"

#include "harness/sandbox/copies.h"
#include "harness/sandbox/journal.h"

namespace amp_regress::sandbox {
namespace {

/// A file that only loses its name is kept by a hard link, and copied if it is written later.
int keep_file(const std::string& path, const struct stat& status, Loss loss) {
  const CopyLock lock;
  const std::string slot = slot_of(path);
  if (origin_in(link_target(slot)) != path) return 0;
  const std::string stored = stored_path(path, status);
  if (loss == Loss::name)
    kernel_call(SYS_linkat, AT_FDCWD, path.c_str(), AT_FDCWD, stored.c_str(), 0);
  if (const int error = store_copy(path, stored, Contents::keep)) return error;
  if (loss == Loss::contents && status.st_nlink > 1) record("other_names", path);
  const std::string placeholder = staging_path(slot);
  if (const int error = add_placeholder(stored, placeholder)) return error;
  return error_of(SYS_renameat, AT_FDCWD, placeholder.c_str(), AT_FDCWD, slot.c_str());
}

int keep_entry(const std::string& path, Loss loss) {
  const std::string slot = slot_of(path);
  struct stat status{};
  if (origin_in(link_target(slot)) == path && status_of(path, status) == 0) {
    if (S_ISREG(status.st_mode)) return keep_file(path, status, loss);
    if (!S_ISDIR(status.st_mode)) return 0;
    if (const int error = copy_entry(slot)) return error;
  }
  if (loss != Loss::name || status_of(slot, status) != 0 || !S_ISDIR(status.st_mode)) return 0;
  std::vector<std::string> names;
  if (const int error = list_folder(slot, names)) return error;
  for (const std::string& name : names) {
    if (const int error = keep_entry(path + name, loss)) return error;
  }
  return 0;
}

/// Replaces the store's hard link to a file with a copy.
int part_from_store(const std::string& path) {
  struct stat status{};
  if (status_of(path, status) != 0 || !S_ISREG(status.st_mode) || status.st_nlink < 2) return 0;
  const CopyLock lock;
  const std::string stored = stored_path(path, status);
  struct stat kept{};
  if (status_of(stored, kept) != 0 || !is_same_file(kept, status)) return 0;
  const std::string copy = staging_path(stored);
  if (const int error = copy_file(path, copy, Contents::keep)) return error;
  return error_of(SYS_renameat, AT_FDCWD, copy.c_str(), AT_FDCWD, stored.c_str());
}

int keep_place(const Place& place, Loss loss) {
  if (loss == Loss::contents) {
    if (const int error = part_from_store(place.seen)) return error;
  }
  // These two errors mean that the command has made one of the folders.
  if (const int error = copy_ancestors(place.seen)) {
    return error == ENOENT || error == ENOTDIR ? 0 : error;
  }
  return loss == Loss::nothing ? 0 : keep_entry(place.seen, loss);
}

}  // namespace

bool is_as_found(const Place& place) {
  return copy_ancestors(place.seen) == 0 &&
         origin_in(link_target(slot_of(place.seen))) == place.seen;
}

void keep_as_found(const Place& place, Loss loss) {
  if (place.error != 0 || place.layer == Layer::passed_through || is_bytecode(place.seen)) return;
  // A call that makes what is already there fails and changes nothing.
  if (loss == Loss::nothing && place.type != 0) return;
  if (keep_place(place, loss) != 0) record("not_kept", place.seen);
}

}  // namespace amp_regress::sandbox
