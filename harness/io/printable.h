#pragma once

#include <string>
#include <string_view>

namespace amp_regress {

/// Writes each control character but the line end and the tab as `\x1b`, so that quoted source
/// lines, paths and exceptions cannot steer a terminal.
std::string printable(std::string_view text);

}  // namespace amp_regress
