#pragma once

#include <filesystem>

namespace amp_regress {

/// The whole command-line program, over the registered scenarios. Returns the exit status.
int run_cli(int argc, char** argv, const std::filesystem::path& default_golden_folder);

}  // namespace amp_regress
