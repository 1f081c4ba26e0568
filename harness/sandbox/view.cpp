#include "harness/sandbox/view.h"

#include <algorithm>
#include <cstdint>

#include "harness/sandbox/copies.h"
#include "harness/sandbox/settings.h"
#include "harness/sandbox/store.h"

namespace amp_regress::sandbox {
namespace {

// This is the kernel's own limit.
constexpr int max_links = 40;

Place failure(int error) {
  Place place;
  place.error = error;
  return place;
}

Place root() {
  Place place;
  if (has_private_files()) {
    place.actual = slot_of("");
  } else {
    place.layer = Layer::real;
  }
  place.type = S_IFDIR;
  return place;
}

/// Moves from a folder to one of its entries, and does not follow the script's symbolic links.
void step_into(Place& place, const std::string& name) {
  place.seen.append("/").append(name);
  place.actual.append("/").append(name);
  if (place.seen == current_settings()->copies) {
    place = root();
    return;
  }
  if (place.seen == current_settings()->memory_copies) place.seen = shared_memory;
  if (place.seen == shared_memory) {
    place.layer = root().layer;
    place.actual = has_private_files() ? slot_of(place.seen) : place.seen;
  } else if (passes_through(place.seen)) {
    place.layer = Layer::passed_through;
    place.actual = place.seen;
  }

  struct stat status{};
  int error = status_of(place.actual, status);
  if (place.layer == Layer::copied) {
    if (error == ENOENT && add_unlisted(place.actual)) error = status_of(place.actual, status);
    if (error == 0 && S_ISLNK(status.st_mode)) {
      if (const std::string origin = origin_in(link_target(place.actual)); !origin.empty()) {
        place.actual = origin;
        place.layer = Layer::real;
      }
      // If it is no placeholder, another process may just have replaced it with a copy.
      error = status_of(place.actual, status);
    }
  }
  if (error == 0 && place.layer == Layer::real && S_ISREG(status.st_mode) && has_private_files()) {
    // The file may have been written under another name, or through a descriptor.
    if (std::string copy = stored_path(place.actual, status); exists(copy)) {
      place.actual = std::move(copy);
    }
  }
  place.type = error == 0 ? status.st_mode & S_IFMT : 0;
  place.size = error == 0 ? status.st_size : 0;
  place.error = error == ENOENT ? 0 : error;
}

/// Links in /proc may stand for pipes and deleted files, which only the kernel can follow.
bool only_kernel_can_follow(const Place& link, const std::string& target) {
  struct stat status{};
  if (!is_within(link.seen, "/proc")) return false;
  // What is already open for writing stays the same file, as /dev/stderr has to.
  if (parent_of(link.seen).ends_with("/fd") && status_of(link.seen, status) == 0 &&
      (status.st_mode & S_IWUSR) != 0) {
    return true;
  }
  return target.starts_with('/') ? status_of(target, status) != 0
                                 : target.find(':') != std::string::npos;
}

/// Crosses all the real folders up to the last name in one step, where none of them needs a look.
void skip_plain_folders(Place& place, std::string& rest) {
  // These are the kernel's numbers for openat2 and RESOLVE_NO_SYMLINKS, from Linux 5.6.
  constexpr long open_with_rules = 437;
  constexpr std::array<std::uint64_t, 3> rules{O_PATH | O_DIRECTORY | O_CLOEXEC, 0, 4};
  const std::string_view folders = std::string_view(rest).substr(0, rest.rfind('/'));
  if (std::ranges::count(folders, '/') < 3 || folders.ends_with('/') || rest.ends_with('/') ||
      folders.find("//") != std::string_view::npos ||
      folders.find("/./") != std::string_view::npos ||
      folders.find("/..") != std::string_view::npos || folders.ends_with("/.")) {
    return;
  }
  std::string seen = std::string(place.seen).append(folders);
  std::string actual = std::string(place.actual).append(folders);
  if (passes_through(seen) ||
      OpenFile(kernel_call(open_with_rules, AT_FDCWD, actual.c_str(), rules.data(), sizeof(rules)))
              .get() < 0) {
    return;
  }
  rest.erase(0, folders.size());
  place.seen = std::move(seen);
  place.actual = std::move(actual);
}

bool follows(LastLink last, const std::string& rest) {
  if (last == LastLink::follow || rest.find_first_not_of('/') != std::string::npos) return true;
  return last == LastLink::follow_before_slash && !rest.empty();
}

Place walk(std::string rest, LastLink last) {
  Place place = root();
  int links = 0;
  bool ends_in_dots = false;
  for (std::size_t start = 0; (start = rest.find_first_not_of('/')) != std::string::npos;) {
    if (place.type != S_IFDIR) return failure(place.type == 0 ? ENOENT : ENOTDIR);
    const std::string name = rest.substr(start, rest.find('/', start) - start);
    rest.erase(0, start + name.size());
    ends_in_dots = name == "." || name == "..";
    if (name == "..") {
      rest.insert(0, parent_of(place.seen) + "/.");
      place = root();
    }
    if (ends_in_dots) continue;

    const Layer outer = place.layer;
    step_into(place, name);
    if (place.error != 0) return place;
    if (outer == Layer::copied && place.layer == Layer::real && place.type == S_IFDIR)
      skip_plain_folders(place, rest);
    if (place.type != S_IFLNK || !follows(last, rest)) continue;
    if (++links > max_links) return failure(ELOOP);
    const std::string target = link_target(place.actual);
    if (only_kernel_can_follow(place, target)) {
      place.actual += rest;
      return place;
    }
    rest.insert(0, target.starts_with('/') ? target : parent_of(place.seen) + "/" + target);
    place = root();
  }
  place.ends_in_slash = !rest.empty();
  place.ends_in_dots = ends_in_dots;
  return place;
}

}  // namespace

Place locate(int folder, const char* path, LastLink last) {
  if (*path == '\0') return failure(ENOENT);
  if (*path == '/') return walk(path, last);
  struct stat status{};
  if (const int error = status_of("", status, folder)) return failure(error);
  if (!S_ISDIR(status.st_mode)) return failure(ENOTDIR);
  const std::string start = actual_path_of(folder);
  return start.empty() ? failure(ENOENT) : walk(as_seen(start) + "/" + path, last);
}

std::string as_seen(const std::string& actual) {
  const Settings& settings = *current_settings();
  if (is_within(actual, settings.copies)) return or_root(actual.substr(settings.copies.size()));
  if (!is_within(actual, settings.memory_copies)) return actual;
  return std::string(shared_memory) + actual.substr(settings.memory_copies.size());
}

std::string actual_path_of(int descriptor) {
  std::string path;
  if (descriptor == AT_FDCWD) {
    std::array<char, PATH_MAX> buffer;
    if (error_of(SYS_getcwd, buffer.data(), buffer.size()) == 0) path = buffer.data();
  } else {
    path = link_target(descriptor_link(descriptor));
  }
  struct stat status{};
  const bool is_gone = path.ends_with(" (deleted)") && status_of(path, status) != 0;
  return path.starts_with('/') && !is_gone ? path : "";
}

void restore_identity(const std::string& actual, dev_t& device, ino_t& inode) {
  struct stat original{};
  const std::string seen = as_seen(actual);
  if (seen != actual && status_of(seen, original) == 0 && S_ISDIR(original.st_mode)) {
    device = original.st_dev;
    inode = original.st_ino;
  }
}

}  // namespace amp_regress::sandbox
