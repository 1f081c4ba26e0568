#include "harness/cli/options.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "harness/cli/help.h"
#include "harness/io/input_error.h"
#include "harness/io/names.h"
#include "harness/io/program_name.h"
#include "harness/io/wrap.h"

namespace amp_regress {
namespace {

InputError not_our_command(const std::string& word, std::vector<std::string> arguments) {
  const auto script = std::ranges::find(arguments, word);
  if (word.ends_with(".py") || word.ends_with(".sh")) {
    arguments.insert(script, word.ends_with(".py") ? "python" : "bash");
  }
  std::ranges::transform(arguments, arguments.begin(), shell_quoted);
  return InputError(
      fmt::format("{0} is no command of {1}; see {1} --help. To check it, type:\n  {1} check {2}",
                  shell_quoted(word), program_name(), fmt::join(arguments, " ")));
}

// CLI11 would wrap a negative seed around, read 010 as octal, and let NaN through a range.
template <typename Number, typename Target>
CLI::Option* add_number(CLI::App& app, const std::string& name, Target& target, Number least,
                        Number most, const std::string& help) {
  const auto read = [&target, name, least, most](const std::string& text) {
    Number value{};
    const char* const end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error != std::errc() || stop != end || !(least <= value && value <= most)) {
      throw InputError(fmt::format("{} takes a {}number from {} to {}, not \"{}\"", name,
                                   std::is_integral_v<Number> ? "whole " : "", least, most, text));
    }
    target = value;
  };
  return app.add_option_function<std::string>(name, read, help)
      ->type_name(std::is_integral_v<Number> ? "N" : "X");
}

template <typename Target>
CLI::Option* add_path(CLI::App& app, const std::string& name, Target& target, const char* type,
                      const std::string& help) {
  const auto read = [&target, name](const std::string& text) {
    if (text.empty()) throw InputError(fmt::format("{} needs a path, but got an empty one", name));
    target = text;
  };
  return app.add_option_function<std::string>(name, read, help)->type_name(type);
}

Shard parse_shard(const std::string& text) {
  std::vector<int> numbers;
  for (const std::string& part : split(text, '/')) {
    int number = 0;
    const char* const end = part.data() + part.size();
    numbers.push_back(std::from_chars(part.data(), end, number).ptr == end ? number : 0);
  }
  if (numbers.size() != 2 || numbers[0] < 1 || numbers[0] > numbers[1] ||
      numbers[1] > shard_limit) {
    throw InputError(
        fmt::format("--shard takes I/N, such as 1/4, with I from 1 to N and N up to {}, not \"{}\"",
                    shard_limit, text));
  }
  return {.index = numbers[0], .count = numbers[1]};
}

// An empty list is refused: a script's unset variable must not switch the check off.
std::vector<std::string> parse_devices(const std::vector<std::string>& lists) {
  std::vector<std::string> devices;
  for (std::string list : lists) {
    std::ranges::replace(list, ' ', ',');
    for (const std::string& name : split(list, ',')) {
      if (name.empty()) continue;
      if (!is_plain_name(name)) {
        throw InputError(fmt::format(
            "--require takes devices as cells name them, such as cuda_h100,emu_a100, not \"{}\"",
            name));
      }
      devices.push_back(name);
    }
  }
  if (devices.empty()) throw InputError("--require needs a device, but got none");
  return devices;
}

void add_common_options(CLI::App& app, Options& options) {
  CLI::Option* const all = app.add_flag("--all")->description("Select every cell");
  app.add_option("--filter", options.selection.globs,
                 "Select the cells whose whole name matches; * crosses /. May be repeated")
      ->type_name("GLOB")
      ->allow_extra_args(false)
      ->excludes(all);
  app.add_option("--emulate", options.selection.emulate,
                 "Run on the CPU with these GPUs' arithmetic: a100,gtx1660,... or all. The command "
                 "devices lists them")
      ->type_name("GPUS")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--device", options.selection.device,
                 "auto, or cuda[:N] to insist on a real GPU. With --emulate, cells run on both")
      ->type_name("DEVICE");
  app.add_option_function<std::string>(
         "--shard", [&options](const std::string& text) { options.shard = parse_shard(text); },
         "Take part I of the selection, split N ways by cost. I counts from 1, and N is at most "
         "4096. Cells that share a run stay together, and a shard without cells still writes its "
         "folder")
      ->type_name("I/N");
  add_number<std::uint64_t>(app, "--seed", options.seed, 0, UINT64_MAX,
                            "Use another seed than 0, and judge outcomes alone");
  add_number(app, "--jobs", options.pool.jobs, 1, 4096,
             "Worker processes; by default one per core, and at most one per GB of memory");
  add_number(app, "--timeout", options.pool.timeout, 0.1, 1e9,
             "Seconds without a step after which a cell has hung; 300 by default");
  add_path(app, "--out", options.out, "DIR",
           "Write results.json, report.html, junit.xml, summary.md and the traces here");
  add_path(app, "--golden", options.golden, "DIR",
           "Where the goldens are; by default the checkout's, or the installed ones");
  app.add_flag("--tolerant", options.tolerant,
               "Compare with goldens as if they came from another environment");
  add_number(app, "--rounding-variant", options.rounding_variant, 0, 1000,
             "Round and sum in another, equally valid way; implies --tolerant");
  app.add_flag("--trace-ops", options.trace_ops,
               "Also record every op under --out, so that diff can name one")
      ->needs("--out");
  app.add_option_function<std::string>(
         "--torch",
         [](const std::string&) {
           throw InputError(
               "--torch needs a rebuild, so give it to the ./amp_regress launcher, or set "
               "AMP_REGRESS_TORCH in CMake");
         },
         "Use this LibTorch folder, conda prefix or Python environment")
      ->type_name("PATH");
}

std::map<CLI::App*, Command> add_commands(CLI::App& app, Options& options) {
  CLI::App* const run = app.add_subcommand("run", "Train one cell, without judging it");
  run->add_option("cell", options.cell, "The cell's full name")->type_name("CELL")->required();
  add_number(*run, "--steps", options.steps, 0, 10'000'000,
             "Stop after N steps, counted from the start of training");
  add_number(*run, "--loss-scale", options.loss_scale, 1e-30, 1e30, "The scale of a static scaler");
  add_path(*run, "--save", options.save, "FILE", "Write a checkpoint after the last step");
  add_path(*run, "--resume", options.resume, "FILE", "Continue from a checkpoint");

  CLI::App* const explain =
      app.add_subcommand("explain", "Find where a cell went wrong, why, and what cures it");
  explain->add_option("cell", options.cell, "The cell's full name")->type_name("CELL")->required();
  add_number(*explain, "--steps", options.steps, 1, 10'000'000,
             "Stop after N steps, counted from the start of training");
  add_number(*explain, "--loss-scale", options.loss_scale, 1e-30, 1e30,
             "The scale of a static scaler");
  add_path(*explain, "--resume", options.resume, "FILE", "Start from a checkpoint");
  explain->add_flag("-v,--verbose", options.verbose,
                    "Also show the op's tensors, the headroom, and the fixes that failed");

  CLI::App* const diff =
      app.add_subcommand("diff", "Show where two runs part, and whether it is rounding");
  diff->add_option("folders", options.folders, "Two folders that --out wrote")
      ->type_name("A B")
      ->expected(2)
      ->required();

  CLI::App* const report = app.add_subcommand("report", "Merge output folders into one report");
  report->add_option("folders", options.folders, "Folders that --out wrote")
      ->type_name("DIR...")
      ->required();
  add_path(*report, "--baseline", options.baseline, "DIR",
           "Put first what changed since this output folder");
  report
      ->add_option_function<std::vector<std::string>>(
          "--require",
          [&options](const std::vector<std::string>& lists) {
            options.required_devices = parse_devices(lists);
          },
          "Fail unless each of these sent results: cuda_h100,emu_a100,...")
      ->type_name("DEVICES")
      ->allow_extra_args(false);

  CLI::App* const calibrate =
      app.add_subcommand("calibrate", "Check the emulator against captured dot products");
  add_path(*calibrate, "--against", options.against, "FILE", "Check against this capture");
  add_path(*calibrate, "--save", options.save, "FILE",
           "Capture dot products on this machine's GPU");

  CLI::App* const help = app.add_subcommand("help", "Explain a cause, a finding or an outcome");
  help->add_option("topic", options.topic, "A name from an answer; without one, list them")
      ->type_name("[NAME]");

  return {{app.add_subcommand("list", "Print the selected cells' names"), Command::list},
          {app.add_subcommand("accept", "Record the selected cells' goldens"), Command::accept},
          {app.add_subcommand("devices", "List real and emulated GPUs, and their safe precision"),
           Command::devices},
          {run, Command::run},
          {explain, Command::explain},
          {diff, Command::diff},
          {report, Command::report},
          {calibrate, Command::calibrate},
          {help, Command::help}};
}

// All commands also let --golden, --jobs and --timeout pass, so that a wrapper can always add them.
const std::vector<std::string>& options_taken_by(Command command) {
  static const std::map<Command, std::vector<std::string>> taken{
      {Command::check,
       {"--all", "--filter", "--emulate", "--device", "--shard", "--seed", "--out", "--tolerant",
        "--rounding-variant", "--trace-ops"}},
      {Command::list, {"--all", "--filter", "--emulate", "--device", "--shard"}},
      {Command::accept, {"--all", "--filter", "--emulate", "--device", "--shard", "--out"}},
      {Command::run,
       {"--emulate", "--device", "--seed", "--out", "--rounding-variant", "--trace-ops"}},
      {Command::explain, {"--emulate", "--device", "--seed", "--out"}},
      {Command::diff, {"--out", "--tolerant"}},
      {Command::report, {"--out"}},
      {Command::devices, {}},
      {Command::calibrate, {"--device"}},
      {Command::help, {}}};
  return taken.at(command);
}

// An option that would be silently ignored is a mistake in the call.
void refuse_misplaced_options(const CLI::App& app, const Options& options,
                              const std::string& name) {
  for (const std::string& option : options_taken_by(Command::check)) {
    if (app.count(option) > 0 &&
        std::ranges::count(options_taken_by(options.command), option) == 0) {
      throw InputError(fmt::format("{} does not take {}", name, option));
    }
  }
  if (options.command == Command::calibrate && options.against.empty() == options.save.empty()) {
    throw InputError("calibrate takes exactly one of --against FILE and --save FILE");
  }
  if (!options.against.empty() && app.count("--device") > 0) {
    throw InputError("calibrate --against runs on the CPU, and does not take --device");
  }
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv, const std::string& version) {
  Options options;
  CLI::App app(
      "Finds mixed-precision training failures, explains them, and keeps them from coming back",
      program_name());
  app.fallthrough()->require_subcommand(0, 1);
  app.formatter_fn([](const CLI::App* shown, const std::string&, CLI::AppFormatMode) {
    return help_text(*shown);
  });
  app.set_help_flag("-h,--help", "Show this text, or after a command that command's");
  app.set_version_flag("--version", version)->description("Show the versions in use");
  add_common_options(app, options);
  // Only for the help: run_cli has handed a proper call over already.
  for (const auto& [name, help] :
       {std::pair("check", "Check your own training command as it is; see check --help"),
        std::pair("python", "Short for check python")}) {
    app.add_subcommand(name, help)->prefix_command()->preparse_callback([name](std::size_t) {
      throw InputError(fmt::format("{} must come first, ahead of its options", name));
    });
  }
  const std::map<CLI::App*, Command> commands = add_commands(app, options);
  app.footer(notes_on_command(""));
  for (const auto& [command, kind] : commands) {
    const std::vector<std::string>& taken = options_taken_by(kind);
    const std::string notes = notes_on_command(command->get_name());
    const std::string general =
        fmt::format("Beside --golden, --jobs and --timeout, it takes these general options: {}.",
                    taken.empty() ? "none" : fmt::to_string(fmt::join(taken, ", ")));
    command->footer(notes + (notes.empty() ? "" : "\n") + wrapped(general, 0));
  }
  // Its arguments could pass for ours, as those of `uv run` do.
  if (argc > 1 && argv[1][0] != '-' &&
      app.get_subcommands([&](const CLI::App* each) { return each->check_name(argv[1]); })
          .empty()) {
    throw not_our_command(argv[1], {argv + 1, argv + argc});
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ExtrasError&) {
    const std::vector<std::string> extras = app.remaining(/*recurse=*/true);
    const auto word = std::ranges::find_if(extras, [](const std::string& each) {
      return !each.empty() && std::isalpha(static_cast<unsigned char>(each.front())) != 0;
    });
    if (word != extras.end() && app.get_subcommands().empty() &&
        app.count("--all") + app.count("--filter") == 0) {
      throw not_our_command(*word, {argv + 1, argv + argc});
    }
    throw InputError(fmt::format("{} not expected: {}\n  see {} --help",
                                 extras.size() == 1 ? "this argument was" : "these arguments were",
                                 fmt::join(extras, " "), program_name()));
  } catch (const CLI::ParseError& error) {
    throw InputError(fmt::format("{}\n  see {} --help", error.what(), program_name()));
  }

  for (CLI::App* const command : app.get_subcommands()) {
    options.command = commands.at(command);
    refuse_misplaced_options(app, options, command->get_name());
  }
  if (options.command == Command::check && app.count("--all") + app.count("--filter") == 0) {
    throw InputError(fmt::format(
        "say what to run: check COMMAND for your own training, or --all or --filter GLOB "
        "for the scenarios\n  see {} --help",
        program_name()));
  }
  return options;
}

}  // namespace amp_regress
