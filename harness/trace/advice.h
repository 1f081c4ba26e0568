#pragma once

#include <filesystem>
#include <string>

#include "harness/trace/trace.h"

namespace amp_regress {

/// How far a real GPU's trace lies from the emulated golden in `file`, as one line. It judges
/// nothing, since emulation does not promise a GPU's numbers. Empty if there is no such file.
std::string advice_from_golden(const Trace& trace, const std::filesystem::path& file);

}  // namespace amp_regress
