#pragma once

#include <filesystem>
#include <string>

namespace amp_regress {

/// A program over the registered scenarios.
struct Program {
  std::string name;
  std::filesystem::path golden_folder;  ///< In its source tree.
};

/// Call this first in main(). In a worker it serves jobs and never returns. Otherwise it gives the
/// default golden folder: share/NAME/golden for an installed program, and else the source tree's.
std::filesystem::path start_program(const Program& program);

/// The whole command line. Returns the exit status.
int run_cli(int argc, char** argv, const Program& program);

}  // namespace amp_regress
