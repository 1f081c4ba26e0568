#pragma once

#include <filesystem>
#include <ostream>

namespace amp_regress {

/// Prints where each cell of two output folders first differs. Returns whether any does.
bool print_folder_diff(std::ostream& out, const std::filesystem::path& a,
                       const std::filesystem::path& b);

}  // namespace amp_regress
