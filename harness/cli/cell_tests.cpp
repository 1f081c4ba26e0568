#include "harness/cli/cell_tests.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "harness/cli/commands.h"
#include "harness/io/input_error.h"
#include "harness/report/wording.h"

namespace amp_regress {

struct CellTests::Suite {
  SuiteOptions options;
  std::vector<Cell> cells;
  std::optional<SuiteRun> run;
};

CellTests::CellTests(std::vector<char*> arguments, const std::filesystem::path& golden_folder)
    : suite_(std::make_unique<Suite>()) {
  if (std::ranges::any_of(arguments,
                          [](std::string_view word) { return word.starts_with("--filter"); })) {
    throw InputError("the tests take no --filter; use --gtest_filter");
  }
  std::string all = "--all";  // The framework's own filter selects the cells.
  arguments.push_back(all.data());
  const auto options =
      parse_options(static_cast<int>(arguments.size()), arguments.data(), version_text());
  if (!options) return;
  if (options->out || options->command != Command::check) {
    throw InputError("the tests take no command or --out; use --gtest_output, or the main program");
  }
  if (options->shard) {
    throw InputError("the tests take no --shard; set GTEST_TOTAL_SHARDS and GTEST_SHARD_INDEX");
  }
  suite_->options = suite_options(*options, golden_folder);
  suite_->cells = select_cells(options->selection);
  for (const Cell& cell : suite_->cells) {
    tests_.push_back({.suite = cell.scenario->name,
                      .name = fmt::format("{}_{}_{}_{}", cell.gpu.id, name_of(cell.precision),
                                          cell.guard.name, name_of(cell.scaler)),
                      .cell = cell.name().id(),
                      .emulated = cell.gpu.emulated()});
  }
}

CellTests::~CellTests() = default;

void CellTests::start(const std::vector<std::size_t>& selected) {
  std::vector<Cell> cells;
  cells.reserve(selected.size());
  for (const std::size_t test : selected) cells.push_back(suite_->cells.at(test));
  suite_->run.emplace(cells, suite_->options);
}

CellTests::Result CellTests::wait_for(std::size_t test) {
  const Cell& cell = suite_->cells.at(test);
  const Verdict verdict = suite_->run->verdict(cell).value_or(skipped(cell, "interrupted"));
  Result result{.notes = verdict.notes};
  if (verdict.status == Status::skip) result.skip_reason = verdict.reasons.at(0);
  if (verdict.status == Status::fail) result.failure = failure_text(verdict);
  if (verdict.trace && !verdict.trace->unemulated_ops.empty()) {
    result.notes.push_back(unemulated_ops_text(verdict.trace->unemulated_ops));
  }
  return result;
}

void CellTests::stop() { suite_->run.reset(); }

}  // namespace amp_regress
