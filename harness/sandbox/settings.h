#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace amp_regress::sandbox {

/// Names the file of settings. A process that has entered the sandbox adds a line with its id.
inline constexpr const char* settings_variable = "AMP_REGRESS_SANDBOX";

inline constexpr std::string_view shared_memory = "/dev/shm";

/// How the names of the folders that `box.py` makes begin.
inline constexpr std::string_view own_folder_prefix = "amp_regress-check-";

/// The entries of `folder` that match one of the patterns are really written.
struct Cache {
  std::string folder;
  std::vector<std::string> patterns;
};

/// `_script/sandbox/box.py` writes these. All paths are canonical.
struct Settings {
  /// The value of the variable for this process and its children.
  std::string text;
  std::string scratch;
  /// A second scratch folder, in memory, for what lies in /dev/shm.
  std::string memory;
  /// The folders in those two that stand for the root of the file system and for /dev/shm.
  std::string copies;
  std::string memory_copies;
  std::string shared;
  std::string working_folder;
  std::vector<Cache> caches;
  std::vector<std::string> temporary_folders;
  /// The scratch folders of the sandbox that this one starts from.
  std::vector<std::string> earlier;
  bool writes = false;
  bool is_rerun = false;
};

/// Returns null while the process is outside the sandbox.
const Settings* current_settings();

/// Reads the settings that a value of the variable names, and returns whether there were any.
bool adopt_settings(std::string_view variable);

/// Whether the process is in a sandbox that keeps its changes from the real files.
inline bool has_private_files() {
  const Settings* settings = current_settings();
  return settings != nullptr && !settings->writes;
}

/// Whether the sandbox leaves changes to this canonical path alone.
bool passes_through(std::string_view path);

bool is_in_scratch(std::string_view path);

/// Whether this is a file that the earlier sandbox put aside.
bool is_kept_original(std::string_view path);

}  // namespace amp_regress::sandbox
