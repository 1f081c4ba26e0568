#include "harness/sandbox/landlock.h"

#include <sys/prctl.h>

#include <cstdint>

#include "harness/sandbox/journal.h"
#include "harness/sandbox/kernel.h"
#include "harness/sandbox/settings.h"

namespace amp_regress::sandbox {
namespace {

// These are the kernel's numbers. Conda's compilers come with headers from before Landlock.
constexpr long create_ruleset = 444;
constexpr long add_rule = 445;
constexpr long restrict_self = 446;
constexpr unsigned ask_for_version = 1;
constexpr int rule_path_beneath = 1;
constexpr unsigned all_threads = 1U << 3;
constexpr std::uint64_t write_file = 1U << 1;
// Bits 4 to 13 stand for removing, making and moving each kind of entry.
constexpr std::uint64_t change_entries = 0x3ff0;
constexpr std::uint64_t truncate_file = 1U << 14;

struct [[gnu::packed]] PathBeneath {
  std::uint64_t allowed;
  std::int32_t folder;
};

std::vector<std::string> writable_paths(const Settings& settings) {
  std::vector<std::string> paths{settings.scratch, settings.memory, settings.shared, "/proc",
                                 "/sys"};
  for (const Cache& cache : settings.caches) paths.push_back(cache.folder);
  // A rule covers all that lies below it, so one for /dev would cover /dev/shm.
  std::vector<std::string> devices;
  list_folder("/dev", devices);
  for (const std::string& name : devices) {
    const std::string path = "/dev" + name;
    if (path != shared_memory && link_target(path).empty()) paths.push_back(path);
  }
  // The user may have sent the output to a file, which a script opens again as /dev/stderr.
  paths.push_back(descriptor_link(STDOUT_FILENO));
  paths.push_back(descriptor_link(STDERR_FILENO));
  return paths;
}

int restrict_to(int rules) {
  // Older kernels restrict only this thread and those that it starts.
  return error_of(restrict_self, rules, all_threads) == 0 ? 0 : error_of(restrict_self, rules, 0U);
}

}  // namespace

void forbid_other_writes() {
  const long version = kernel_call(create_ruleset, nullptr, 0UL, ask_for_version);
  // The first version forbids every rename from one folder to another.
  if (version < 2) return record("no_landlock");
  if (version < 3) record("old_landlock");
  const std::uint64_t file_writes = write_file | (version >= 3 ? truncate_file : 0);
  const std::uint64_t writes = file_writes | change_entries;
  const OpenFile rules(kernel_call(create_ruleset, &writes, sizeof(writes), 0U));
  for (const std::string& path : writable_paths(*current_settings())) {
    const OpenFile allowed(path, O_PATH);
    struct stat status{};
    if (allowed.get() < 0 || status_of("", status, allowed.get()) != 0) continue;
    const PathBeneath rule{S_ISDIR(status.st_mode) ? writes : file_writes, allowed.get()};
    kernel_call(add_rule, rules.get(), rule_path_beneath, &rule, 0U);
  }
  prctl(PR_SET_NO_NEW_PRIVS, 1UL, 0UL, 0UL, 0UL);
  if (restrict_to(rules.get()) != 0) record("no_landlock");
}

}  // namespace amp_regress::sandbox
