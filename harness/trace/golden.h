#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "harness/trace/tolerance.h"
#include "harness/trace/trace.h"

namespace amp_regress {

/// An accepted trace, and how far another environment may stray from it.
struct Golden {
  Trace trace;
  Tolerance tolerance;
  /// False where a real GPU gave other bits when asked again: some kernels add in no fixed order.
  bool repeats_exactly = true;
  bool altered = false;  ///< Its content is not what its checksum was made from.
};

std::string golden_text(const Golden& golden);

/// Throws an InputError that names `file` for a truncated, foreign or newer golden.
Golden parse_golden(std::string_view text, const std::string& file);

/// Empty if there is no such file.
std::optional<Golden> load_golden(const std::filesystem::path& file);

}  // namespace amp_regress
