#pragma once

#include <string>

#include "harness/sandbox/kernel.h"

// Paths are resolved here as the script should see them: the real tree, overlaid with the copies.
namespace amp_regress::sandbox {

enum class Layer { real, copied, passed_through };

/// What to do with a symbolic link at the end of a path. The kernel follows one that has a slash
/// after it, except for the calls that make, rename or remove the entry itself.
enum class LastLink { follow, follow_before_slash, keep };

struct Place {
  /// Why the path leads nowhere. The absence of its last name alone is no error.
  int error = 0;
  /// The canonical path that the script sees, which is empty for the root.
  std::string seen;
  /// Where the kernel finds it.
  std::string actual;
  Layer layer = Layer::copied;
  /// The S_IFMT bits, or zero if the entry is absent.
  mode_t type = 0;
  off_t size = 0;
  bool ends_in_slash = false;
  bool ends_in_dots = false;
};

Place locate(int folder, const char* path, LastLink last);

/// Turns a path that the kernel reports into the one that the script sees.
std::string as_seen(const std::string& actual);

/// Returns the kernel's path for a descriptor or AT_FDCWD, or nothing if it has none.
std::string actual_path_of(int descriptor);

/// Gives a copied folder the identity of its original. Programs that walk a tree stop if a folder's
/// inode changes under them.
void restore_identity(const std::string& actual, dev_t& device, ino_t& inode);

}  // namespace amp_regress::sandbox
