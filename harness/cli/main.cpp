#include <filesystem>
#include <system_error>

#include "harness/cli/cli.h"

namespace {

// An installed program lies in bin/, beside share/. Any other uses the checkout that built it.
std::filesystem::path default_golden_folder() {
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", error);
  std::filesystem::path installed =
      program.parent_path().parent_path() / "share/amp_regress/golden";
  if (!error && std::filesystem::is_directory(installed, error)) return installed;
  return AMP_REGRESS_GOLDEN_FOLDER;
}

}  // namespace

int main(int argc, char** argv) {
  return amp_regress::run_cli(argc, argv, default_golden_folder());
}
