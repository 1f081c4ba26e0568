#include "harness/cli/cli.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "harness/arithmetic/vector_target.h"
#include "harness/cli/commands.h"
#include "harness/gpu/installation.h"
#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/io/program_name.h"
#include "harness/report/folder_diff.h"
#include "harness/report/help/topics.h"
#include "harness/report/run_diff_files.h"
#include "harness/suite/worker.h"

namespace amp_regress {
namespace {

constexpr int exit_after_signal = 128;  // Plus the signal's number, as a shell reports it.

int list_cells(const Options& options) {
  for (const Cell& cell : chosen_cells(options).cells) std::cout << cell.name().id() << '\n';
  return exit_passed;
}

int show_diff(const Options& options) {
  if (options.out) prepare_folder(*options.out);
  const RunDiff diff = print_folder_diff(std::cout, options.folders[0], options.folders[1]);
  if (options.out) write_diff_files(*options.out, diff);
  return diff.fails(options.tolerant) ? exit_failed : exit_passed;
}

int run_command(const Options& options, const std::filesystem::path& default_golden_folder) {
  const SuiteOptions suite = suite_options(options, default_golden_folder);
  switch (options.command) {
    case Command::check:
      return check_cells(options, suite);
    case Command::list:
      return list_cells(options);
    case Command::accept:
      return accept_goldens(options, suite);
    case Command::run:
      return run_one_cell(options);
    case Command::diff:
      return show_diff(options);
    case Command::report:
      return merge_reports(options);
    case Command::explain:
      return explain_one_cell(options);
    case Command::devices:
      return list_devices();
    case Command::calibrate:
      return options.save.empty() ? calibrate_against(options.against) : save_capture(options);
    case Command::help:
      std::cout << help_on(options.topic);
      return exit_passed;
  }
  return exit_bad_input;
}

// The command is the Python package's, and runs in the environment of the user's script.
int hand_over_to_python(int argc, char** argv) {
  const char* const chosen = std::getenv("AMP_REGRESS_PYTHON");
  std::string python = chosen != nullptr ? chosen : "python3";
  std::string flag = "-m";
  std::string package = "amp_regress";
  std::vector<char*> words{python.data(), flag.data(), package.data()};
  words.insert(words.end(), argv + 1, argv + argc + 1);
  execvp(words[0], words.data());
  complain(fmt::format("cannot start {}; set AMP_REGRESS_PYTHON to a Python that has amp_regress",
                       python));
  return exit_bad_input;
}

}  // namespace

std::string version_text() {
  return fmt::format("amp_regress {}, LibTorch {}\nvector targets: {}", AMP_REGRESS_VERSION,
                     libtorch_version(), fmt::join(vector_targets(), " "));
}

std::filesystem::path start_program(const Program& program) {
  serve_if_worker();
  program_name() = program.name;
  std::error_code error;
  const std::filesystem::path file = std::filesystem::read_symlink("/proc/self/exe", error);
  // The Python package sets this, because it may keep the program in a cache.
  const char* const chosen = std::getenv("AMP_REGRESS_SHARE");
  const std::filesystem::path share =
      chosen != nullptr ? chosen : file.parent_path().parent_path() / "share";
  std::filesystem::path installed = share / program.name / "golden";
  if (!error && std::filesystem::is_directory(installed, error)) return installed;
  return program.golden_folder;
}

int run_cli(int argc, char** argv, const Program& program) {
  const std::filesystem::path default_golden_folder = start_program(program);
  const std::string_view first = argc > 1 ? argv[1] : "";
  if (first == "check" || first == "python") return hand_over_to_python(argc, argv);
  std::signal(SIGXFSZ, SIG_IGN);  // A file-size limit becomes an error, like a full disk.
  try {
    const auto options = parse_options(argc, argv, version_text());
    if (!options) return exit_passed;
    const int status = run_command(*options, default_golden_folder);
    if (!std::cout.flush()) throw InputError("cannot write to standard output");
    return stopping_signal() == 0 ? status : exit_after_signal + stopping_signal();
  } catch (const std::exception& error) {
    complain(error.what());
    return exit_bad_input;
  }
}

}  // namespace amp_regress
