// Every cell as a GoogleTest test, named scenario.device_precision_guard_scaler.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <iostream>

#include "harness/cli/commands.h"
#include "harness/io/input_error.h"
#include "harness/report/wording.h"
#include "harness/suite/worker.h"

namespace amp_regress {
namespace {

// The tests that the filter selects run together, so they share workers and controls.
class SelectedCells : public testing::Environment {
 public:
  explicit SelectedCells(SuiteOptions options) : options_(std::move(options)) {}

  void add(const testing::TestInfo* test, const Cell& cell) { tests_.emplace_back(test, cell); }

  void SetUp() override {
    std::vector<Cell> cells;
    for (const auto& [test, cell] : tests_) {
      if (test->should_run()) cells.push_back(cell);
    }
    run_ = std::make_unique<SuiteRun>(cells, options_);
  }

  void TearDown() override { run_.reset(); }

  std::optional<Verdict> verdict(const Cell& cell) { return run_->verdict(cell); }

 private:
  SuiteOptions options_;
  std::vector<std::pair<const testing::TestInfo*, Cell>> tests_;
  std::unique_ptr<SuiteRun> run_;
};

class CellTest : public testing::Test {
 public:
  CellTest(SelectedCells& cells, Cell cell) : cells_(cells), cell_(std::move(cell)) {}

 private:
  void TestBody() override {
    const Verdict verdict = cells_.verdict(cell_).value_or(skipped(cell_, "interrupted"));
    if (verdict.status == Status::skip) GTEST_SKIP() << verdict.reasons.at(0);
    RecordProperty("cell", verdict.name.id());
    RecordProperty("emulated", verdict.emulated ? "true" : "false");
    for (const std::string& note : verdict.notes) std::cout << note << '\n';
    if (verdict.trace && !verdict.trace->unemulated_ops.empty()) {
      std::cout << unemulated_ops_text(verdict.trace->unemulated_ops) << '\n';
    }
    if (verdict.status == Status::fail)
      FAIL() << verdict.name.id() << '\n' << failure_text(verdict);
  }

  SelectedCells& cells_;
  Cell cell_;
};

int run_tests(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // What GoogleTest left are our options, such as --emulate; its own filter selects the cells.
  std::string all = "--all";
  std::vector<char*> arguments(argv, argv + argc);
  arguments.push_back(all.data());
  const auto options = parse_options(static_cast<int>(arguments.size()), arguments.data(), "");
  if (!options) return exit_passed;
  if (options->out || options->command != Command::check) {
    throw InputError(
        "scenario_tests takes no command or --out; use --gtest_output, or amp_regress");
  }
  if (options->shard) {
    throw InputError(
        "scenario_tests takes no --shard; set GTEST_TOTAL_SHARDS and GTEST_SHARD_INDEX");
  }

  auto* const selected = new SelectedCells(suite_options(*options, AMP_REGRESS_GOLDEN_FOLDER));
  testing::AddGlobalTestEnvironment(selected);
  for (const Cell& cell : select_cells(options->selection)) {
    const std::string name = fmt::format("{}_{}_{}_{}", cell.gpu.id, name_of(cell.precision),
                                         cell.guard.name, name_of(cell.scaler));
    selected->add(testing::RegisterTest(
                      cell.scenario->name.c_str(), name.c_str(), nullptr, nullptr, __FILE__,
                      __LINE__, [=]() -> testing::Test* { return new CellTest(*selected, cell); }),
                  cell);
  }
  const int status = RUN_ALL_TESTS();
  const bool filter_matched = testing::UnitTest::GetInstance()->test_to_run_count() > 0;
  // A shard may well be empty, but a filter that matches nothing must not pass.
  if (!filter_matched && std::getenv("GTEST_TOTAL_SHARDS") == nullptr) {
    throw InputError("the filter matches no test; see --gtest_list_tests");
  }
  return status;
}

}  // namespace
}  // namespace amp_regress

int main(int argc, char** argv) {
  amp_regress::serve_if_worker();
  try {
    return amp_regress::run_tests(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "scenario_tests: " << error.what() << '\n';
    return amp_regress::exit_bad_input;
  }
}
