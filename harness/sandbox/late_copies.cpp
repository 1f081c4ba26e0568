#include "harness/sandbox/late_copies.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "harness/sandbox/copies.h"
#include "harness/sandbox/faults.h"
#include "harness/sandbox/found.h"
#include "harness/sandbox/journal.h"
#include "harness/sandbox/open_files.h"
#include "harness/sandbox/settings.h"
#include "harness/sandbox/watcher.h"

namespace amp_regress::sandbox {
namespace {

/// The files whose mappings in this process should be writable. It needs the SwapLock.
std::vector<struct stat>& mapped_for_writing() {
  static std::vector<struct stat>* files = nullptr;
  if (files == nullptr) files = new std::vector<struct stat>;
  return *files;
}

bool is_mapped_for_writing(const struct stat& file) {
  return std::ranges::any_of(mapped_for_writing(),
                             [&](const struct stat& each) { return is_same_file(each, file); });
}

/// With --write there is no copy to move to, and `kept` is opened again, this time for writing.
void move_over(const std::vector<Descriptor>& descriptors, const struct stat* kept) {
  const auto target_of = [&](const std::string& path, const struct stat& file) -> std::string {
    if (!has_private_files()) return kept != nullptr && is_same_file(file, *kept) ? path : "";
    const std::string stored = stored_path(path, file);
    return exists(stored) ? stored : "";
  };
  for (const Mapping& mapping : shared_mappings()) {
    if (mapping.is_writable || mapping.file.st_size <= large_size) continue;
    if (const std::string target = target_of(mapping.path, mapping.file); !target.empty()) {
      remap(mapping, target, is_mapped_for_writing(mapping.file));
    }
  }
  std::vector<Reopening> reopenings;
  for (const Descriptor& each : descriptors) {
    if (std::string target = target_of(each.path, each.file); !target.empty()) {
      reopenings.push_back({each, has_private_files() ? target : descriptor_link(each.number)});
    }
  }
  reopen(reopenings);
}

void catch_up() {
  const SwapLock lock;
  move_over(descriptors_larger_than(large_size), nullptr);
}

void expect_late_copies() {
  SwapLock::switch_on();
  if (has_private_files()) watch_for_copies(catch_up);
}

int copy_late(const std::string& path, const struct stat& file) {
  expect_late_copies();
  const std::string stored = stored_path(path, file);
  {
    const SwapLock lock;
    // Copying closes a descriptor of the file, at which the kernel forgets this process's locks.
    const std::vector<Descriptor> descriptors = descriptors_larger_than(large_size);
    if (has_private_files()) {
      const CopyLock copying;
      if (const int error = store_copy(path, stored, Contents::keep)) return error;
    } else {
      keep_as_found(locate(AT_FDCWD, path.c_str(), LastLink::keep), Loss::contents);
    }
    move_over(descriptors, &file);
  }
  if (!has_private_files()) return 0;
  const Place place = locate(AT_FDCWD, path.c_str(), LastLink::keep);
  if (place.actual == stored && copy_ancestors(place.seen) == 0) {
    copy_entry(slot_of(place.seen));
    announce(place.seen, Change::write);
  }
  wake_watchers();
  return 0;
}

}  // namespace

int open_late(const std::string& path, int flags) {
  expect_late_copies();
  const auto descriptor = static_cast<int>(
      kernel_call(SYS_openat, AT_FDCWD, path.c_str(), flags & ~(O_ACCMODE | O_CREAT)));
  if (descriptor < 0) return -1;
  mark_as_late(descriptor);
  // Another process may have made the copy since the path was resolved.
  struct stat file{};
  status_of("", file, descriptor);
  if (has_private_files() && exists(stored_path(path, file))) catch_up();
  return descriptor;
}

int copy_for_descriptor(int descriptor) {
  struct stat file{};
  const std::string path = link_target(descriptor_link(descriptor));
  if (const int error = status_of("", file, descriptor)) return error;
  // Another thread may have been quicker.
  return is_late(descriptor) ? copy_late(path, file) : 0;
}

bool copy_for_address(const void* address) {
  if (!SwapLock::is_on()) return false;
  Mapping found;
  {
    const SwapLock lock;
    for (const Mapping& mapping : shared_mappings()) {
      const auto number = reinterpret_cast<std::uintptr_t>(address);
      if (mapping.start <= number && number < mapping.end) found = mapping;
    }
    if (found.is_writable) return true;
    if (found.path.empty() || !is_mapped_for_writing(found.file)) return false;
  }
  if (const int error = copy_late(found.path, found.file)) {
    say(found.path + " could not be copied for writing: " + std::strerror(error));
    return false;
  }
  const SwapLock lock;
  return std::ranges::any_of(shared_mappings(), [&](const Mapping& mapping) {
    return mapping.is_writable && mapping.start <= found.start && found.start < mapping.end;
  });
}

void* map_late(void* address, std::size_t size, int protection, int flags, int descriptor,
               off_t offset) {
  expect_late_copies();
  const SwapLock lock;
  if (struct stat file{}; is_late(descriptor) && status_of("", file, descriptor) == 0) {
    if (!is_mapped_for_writing(file)) mapped_for_writing().push_back(file);
    catch_write_faults();
    protection = (protection & ~PROT_WRITE) | PROT_READ;
  }
  return map(address, size, protection, flags, descriptor, offset);
}

void publish_copies() {
  if (SwapLock::is_on()) catch_up();
  wake_watchers();
}

}  // namespace amp_regress::sandbox
