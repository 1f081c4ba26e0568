// The file run.trace: a line that names the format, and then blocks, each with its length and a
// checksum. A block holds a step, or JSON on the whole run. docs/reference/files.md has the rest.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "harness/compare/traced_step.h"
#include "harness/trace/trace.h"

namespace amp_regress {

inline constexpr std::string_view run_file_name = "run.trace";

struct RunFacts {
  Properties environment;         ///< Packages, switches, arguments and the GPU.
  std::vector<std::string> gaps;  ///< What the trace lacks, in words.
  std::string error;              ///< With which the command ended.
  bool reached_limit = false;     ///< `--steps` ended it.
};

/// Gives the bytes of a file, in order. Each text is stored once, in the first block that has it.
class RunEncoder {
 public:
  static std::string start();
  std::string block_of(const TracedStep& step);
  /// A later one replaces an earlier, and a whole file ends with one.
  [[nodiscard]] std::string block_of(const RunFacts& facts) const;

 private:
  std::unordered_map<const char*, std::size_t> numbers_;
  std::size_t steps_ = 0;
};

/// A run in memory, whose steps are decoded when they are asked for. Throws InputError.
class StoredRun {
 public:
  /// A process that was killed leaves a file that `may_be_cut`.
  StoredRun(std::string bytes, std::string file, bool may_be_cut = false);
  static StoredRun in_folder(const std::filesystem::path& folder);

  [[nodiscard]] const RunFacts& facts() const { return facts_; }
  [[nodiscard]] int step_count() const { return static_cast<int>(steps_.size()); }
  [[nodiscard]] TracedStep step(int number) const;

 private:
  struct Span {
    std::size_t start;
    std::size_t length;
  };

  std::string bytes_;
  std::string file_;
  RunFacts facts_;
  std::vector<std::string_view> texts_{""};
  std::vector<Span> steps_;
};

}  // namespace amp_regress
