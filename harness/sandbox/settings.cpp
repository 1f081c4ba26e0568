#include "harness/sandbox/settings.h"

#include <fnmatch.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <utility>

#include "harness/sandbox/kernel.h"

namespace amp_regress::sandbox {
namespace {

std::atomic<const Settings*> adopted;
std::atomic<bool> environment_was_read;

/// Each record is a key, a space and a value, and ends in a null character.
Settings parse_settings(std::string_view records) {
  Settings settings;
  while (!records.empty()) {
    std::string_view value = take_until('\0', records);
    const std::string_view key = take_until(' ', value);
    if (key == "scratch") settings.scratch = value;
    if (key == "memory") settings.memory = value;
    if (key == "shared") settings.shared = value;
    if (key == "working_folder") settings.working_folder = value;
    if (key == "cache") settings.caches.push_back({std::string(value), {}});
    if (key == "pattern") settings.caches.back().patterns.emplace_back(value);
    if (key == "temporary") settings.temporary_folders.emplace_back(value);
    if (key == "earlier") settings.earlier.emplace_back(value);
    if (key == "writes") settings.writes = true;
    if (key == "rerun") settings.is_rerun = true;
  }
  settings.copies = settings.scratch + "/root";
  settings.memory_copies = settings.memory + "/root";
  return settings;
}

bool is_in_cache(std::string_view path, const Cache& cache) {
  if (path.size() == cache.folder.size() || !is_within(path, cache.folder)) return false;
  path.remove_prefix(cache.folder.size() + 1);
  const std::string name(take_until('/', path));
  return std::ranges::any_of(cache.patterns, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace

const Settings* current_settings() {
  // Another library's constructor can get here before ours has run.
  if (!environment_was_read && !environment_was_read.exchange(true)) {
    if (const char* variable = std::getenv(settings_variable)) adopt_settings(variable);
  }
  return adopted;
}

bool adopt_settings(std::string_view variable) {
  const std::string file(take_until('\n', variable));
  Settings settings = parse_settings(contents_of(file));
  if (settings.scratch.empty()) return false;
  settings.text = file + "\n" + std::to_string(getpid());
  // Settings are never freed, because other threads and exit handlers may still be using them.
  adopted = new Settings(std::move(settings));
  return true;
}

bool passes_through(std::string_view path) {
  const Settings& settings = *current_settings();
  return (is_within(path, "/dev") && !is_within(path, shared_memory)) || is_within(path, "/proc") ||
         is_within(path, "/sys") || is_in_scratch(path) || is_within(path, settings.shared) ||
         std::ranges::any_of(settings.caches,
                             [&](const Cache& cache) { return is_in_cache(path, cache); });
}

bool is_in_scratch(std::string_view path) {
  return is_within(path, current_settings()->scratch) ||
         is_within(path, current_settings()->memory);
}

bool is_kept_original(std::string_view path) {
  return std::ranges::any_of(current_settings()->earlier,
                             [&](const std::string& folder) { return is_within(path, folder); });
}

}  // namespace amp_regress::sandbox
