#include "harness/sandbox/redirect.h"

#include <cstdio>

#include "harness/sandbox/copies.h"
#include "harness/sandbox/found.h"
#include "harness/sandbox/journal.h"
#include "harness/sandbox/late_copies.h"
#include "harness/sandbox/raw_calls.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

Redirected refuse(int error) { return {error, ""}; }

/// Allocators read these files as they start, so asking for one must not allocate.
bool is_kernel_setting(std::string_view path) {
  return path.starts_with("/sys/") ||
         (path.starts_with("/proc/") && path.find("/fd/") == std::string_view::npos &&
          path.find("/cwd") == std::string_view::npos &&
          path.find("/root") == std::string_view::npos);
}

bool is_outside(const char* path) {
  if (path == nullptr || current_settings() == nullptr) return true;
  look_at_new_code();
  return false;
}

int error_unless_present(const Place& place) {
  if (place.error != 0) return place.error;
  if (place.type == 0) return ENOENT;
  return place.ends_in_slash && place.type != S_IFDIR ? ENOTDIR : 0;
}

int write_error(const std::string& path) {
  const int error = error_of(SYS_faccessat, AT_FDCWD, path.c_str(), W_OK);
  return error == EACCES || error == EROFS ? error : 0;
}

/// The script owns every copy, but should be refused where it would be without the sandbox.
int folder_write_error(const std::string& seen) {
  struct stat status{};
  if (status_of(or_root(seen), status) != 0) return 0;
  const int error = write_error(or_root(seen));
  return error == EACCES && status.st_uid == geteuid() ? 0 : error;
}

/// Prepares for a change to the folder that holds the entry.
Redirected own_name(const Place& place) {
  const char* slash = place.ends_in_slash ? "/" : "";
  const std::string slot = slot_of(place.seen);
  if (place.layer == Layer::passed_through) {
    // A cache's folder may have been copied, and then has to list the new entry too.
    if (place.type == 0 && !passes_through(parent_of(place.seen)) &&
        locate(AT_FDCWD, or_root(parent_of(place.seen)).c_str(), LastLink::keep).layer ==
            Layer::copied) {
      add_placeholder(place.seen, slot);
    }
    return {0, place.actual + slash};
  }
  if (const int error = folder_write_error(parent_of(place.seen))) return refuse(error);
  if (const int error = copy_ancestors(place.seen)) return refuse(error);
  // Somebody outside has removed the original, and the kernel would follow its placeholder.
  if (place.type == 0 && !origin_in(link_target(slot)).empty()) {
    kernel_call(SYS_unlinkat, AT_FDCWD, slot.c_str(), 0);
  }
  return {0, slot + slash};
}

Redirected for_removing(const Place& place) {
  Redirected entry = own_name(place);
  if (entry.error() == 0 && place.layer != Layer::passed_through && exists(place.seen)) {
    record("removed", place.seen);
    announce(place.seen, Change::removal);
  }
  return entry;
}

/// Prepares for a change to the entry itself.
Redirected own_entry(const Place& place, Contents contents = Contents::keep) {
  if (place.layer != Layer::real) return {0, place.actual};
  if (const int error = copy_ancestors(place.seen)) return refuse(error);
  if (const int error = copy_entry(slot_of(place.seen), contents)) return refuse(error);
  if (place.type == S_IFREG && place.size > large_size) publish_copies();
  return {0, slot_of(place.seen)};
}

Redirected for_writing(const Place& place, int flags) {
  if (place.layer == Layer::passed_through || place.type != S_IFREG) return {0, place.actual};
  if (const int error = write_error(place.actual)) return refuse(error);
  const bool truncates = (flags & O_TRUNC) != 0;
  // A file that is opened for reading too may never be written.
  if (truncates || (flags & O_ACCMODE) == O_WRONLY) announce(place.seen, Change::write);
  return own_entry(place, truncates ? Contents::discard : Contents::keep);
}

Redirected for_new_file(const Place& place, int flags) {
  Redirected file = own_name(place);
  if (file.error() == 0)
    announce(place.seen, (flags & O_EXCL) != 0 ? Change::creation : Change::write);
  return file;
}

Redirected for_removing_folder(const Place& place) {
  if (place.ends_in_dots) return refuse(EINVAL);
  if (place.type != S_IFDIR) return refuse(ENOTDIR);
  if (const int error = own_entry(place).error()) return refuse(error);
  return for_removing(place);
}

LastLink last_link_for(Use use, int flags) {
  if (use == Use::create || use == Use::unlink || use == Use::remove_folder) return LastLink::keep;
  return (flags & AT_SYMLINK_NOFOLLOW) != 0 ? LastLink::follow_before_slash : LastLink::follow;
}

/// A real folder must be seen at its real path, because that is all that its descriptors tell us.
/// The folders below one that moves are therefore copied, though their files are not.
int prepare_to_move(const Place& place, const Place& destination) {
  if (place.layer == Layer::passed_through) return 0;
  if (destination.layer == Layer::passed_through) {
    return copy_folders(slot_of(place.seen), Files::copy);
  }
  if (const int error = copy_folders(slot_of(place.seen))) return error;
  if (const std::string here = actual_path_of(AT_FDCWD); is_within(here, place.seen)) {
    return error_of(SYS_chdir, slot_of(here).c_str());
  }
  return 0;
}

int prepare_rename(const Place& from, const Place& to, unsigned flags) {
  if (from.error != 0 || to.error != 0) return from.error != 0 ? from.error : to.error;
  if (from.ends_in_dots || to.ends_in_dots) return EBUSY;
  if (from.type == 0) return ENOENT;
  if (const int error = own_name(from).error()) return error;
  if (const int error = own_name(to).error()) return error;
  if (const int error = prepare_to_move(from, to)) return error;
  if ((flags & RENAME_EXCHANGE) != 0) return prepare_to_move(to, from);
  // The kernel has to see a folder there to tell whether it may be replaced.
  return to.type == S_IFDIR ? own_entry(to).error() : 0;
}

Loss loss_for(Use use) {
  if (use == Use::create) return Loss::nothing;
  return use == Use::change_attributes ? Loss::contents : Loss::name;
}

/// With --write, a call keeps its path, and what it is about to change is put aside.
Redirected after_keeping(Loss loss, const char* path, int folder, LastLink last) {
  const int error = errno;
  keep_as_found(locate(folder, path, last), loss);
  errno = error;
  return Redirected(path);
}

}  // namespace

Redirected redirect(Use use, const char* path, int folder, int flags) {
  if ((use == Use::read && path != nullptr && is_kernel_setting(path)) || is_outside(path))
    return Redirected(path);
  if (use == Use::read && !has_private_files()) return Redirected(path);
  if (*path == '\0' && (flags & AT_EMPTY_PATH) != 0) {
    if (use == Use::read) return Redirected(path);
    const Redirected copy = redirect_descriptor(folder);
    return copy.error() == 0 && copy.path() == nullptr ? Redirected(path) : copy;
  }

  if (!has_private_files()) {
    return after_keeping(loss_for(use), path, folder, last_link_for(use, flags));
  }
  const Place place = locate(folder, path, last_link_for(use, flags));
  if (use == Use::create && place.error == 0) {
    return place.type == 0 ? own_name(place) : refuse(EEXIST);
  }
  if (const int error = error_unless_present(place)) return refuse(error);
  switch (use) {
    case Use::change_attributes:
      return own_entry(place);
    case Use::unlink:
      return place.type == S_IFDIR ? refuse(EISDIR) : for_removing(place);
    case Use::remove_folder:
      return for_removing_folder(place);
    default:
      return {0, place.actual};
  }
}

Redirected redirect_open(const char* path, int folder, int flags) {
  if ((flags & O_PATH) != 0 || (flags & (O_ACCMODE | O_CREAT | O_TRUNC)) == O_RDONLY) {
    return redirect(Use::read, path, folder, (flags & O_NOFOLLOW) != 0 ? AT_SYMLINK_NOFOLLOW : 0);
  }
  if (is_outside(path)) return Redirected(path);
  if ((flags & O_TMPFILE) == O_TMPFILE) return redirect(Use::change_attributes, path, folder);

  const bool creates = (flags & O_CREAT) != 0;
  const bool must_be_new = creates && (flags & O_EXCL) != 0;
  const bool follows = !must_be_new && (flags & O_NOFOLLOW) == 0;
  const LastLink last = follows ? LastLink::follow : LastLink::keep;
  if (!has_private_files()) {
    return after_keeping(must_be_new ? Loss::nothing : Loss::contents, path, folder, last);
  }
  const Place place = locate(folder, path, last);
  if (creates && place.error == 0) {
    if (place.ends_in_slash) return refuse(EISDIR);
    if (place.type == 0) return for_new_file(place, flags);
    if (must_be_new) return refuse(EEXIST);
  }
  if (const int error = error_unless_present(place)) return refuse(error);
  return for_writing(place, flags);
}

std::string path_to_open_late(const char* path, int folder, int flags) {
  // LMDB keeps a second descriptor that is only for writing, whether it writes or not.
  const int appends = (flags & O_ACCMODE) == O_WRONLY ? O_APPEND : 0;
  if ((flags & O_ACCMODE) == O_RDONLY ||
      (flags & (appends | O_TRUNC | O_EXCL | O_PATH | O_DIRECTORY)) != 0 || is_outside(path))
    return "";
  const Place place =
      locate(folder, path, (flags & O_NOFOLLOW) != 0 ? LastLink::keep : LastLink::follow);
  if (error_unless_present(place) != 0 || place.layer != Layer::real || place.type != S_IFREG ||
      place.size <= large_size || write_error(place.actual) != 0) {
    return "";
  }
  const bool is_original = has_private_files() ? !is_in_scratch(place.actual) : is_as_found(place);
  return is_original ? place.actual : "";
}

Redirected redirect_descriptor(int descriptor) {
  if (current_settings() == nullptr) return Redirected(nullptr);
  const std::string actual = actual_path_of(descriptor);
  struct stat status{};
  if (actual.empty() || (passes_through(actual) && !is_kept_original(actual)) ||
      status_of("", status, descriptor) != 0) {
    return Redirected(nullptr);
  }
  if (!has_private_files()) {
    after_keeping(Loss::contents, actual.c_str(), AT_FDCWD, LastLink::keep);
    return Redirected(nullptr);
  }
  // The script may have renamed or removed the file since it opened it.
  if (S_ISREG(status.st_mode) &&
      locate(AT_FDCWD, actual.c_str(), LastLink::keep).actual != actual) {
    const std::string stored = stored_path(actual, status);
    if (const CopyLock lock; const int error = store_copy(actual, stored, Contents::keep))
      return refuse(error);
    if (status.st_size > large_size) publish_copies();
    return {0, stored};
  }
  return redirect(Use::change_attributes, actual.c_str(), AT_FDCWD, AT_SYMLINK_NOFOLLOW);
}

RedirectedPair redirect_rename(int from_folder, const char* from, int to_folder, const char* to,
                               unsigned flags) {
  if (is_outside(from) || is_outside(to)) return {Redirected(from), Redirected(to)};
  if (!has_private_files()) {
    return {after_keeping(Loss::name, from, from_folder, LastLink::keep),
            after_keeping(Loss::name, to, to_folder, LastLink::keep)};
  }
  const Place source = locate(from_folder, from, LastLink::keep);
  const Place destination = locate(to_folder, to, LastLink::keep);
  if (const int error = prepare_rename(source, destination, flags)) {
    return {refuse(error), refuse(error)};
  }
  announce(destination.seen, Change::write);
  return {for_removing(source), own_name(destination)};
}

}  // namespace amp_regress::sandbox
