// Every cell as a GoogleTest test, named scenario.device_precision_guard_scaler.
#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <stdexcept>

#include "harness/cli/cell_tests.h"
#include "harness/cli/cli.h"

namespace amp_regress {
namespace {

class CellTest : public testing::Test {
 public:
  CellTest(CellTests& cells, std::size_t number) : cells_(cells), number_(number) {}

 private:
  void TestBody() override {
    const CellTests::Test& test = cells_.tests()[number_];
    const CellTests::Result result = cells_.wait_for(number_);
    if (!result.skip_reason.empty()) GTEST_SKIP() << result.skip_reason;
    RecordProperty("cell", test.cell);
    RecordProperty("emulated", test.emulated ? "true" : "false");
    for (const std::string& note : result.notes) std::cout << note << '\n';
    if (!result.failure.empty()) FAIL() << test.cell << '\n' << result.failure;
  }

  CellTests& cells_;
  std::size_t number_;
};

class SelectedCells : public testing::Environment {
 public:
  explicit SelectedCells(CellTests& cells) : cells_(cells) {
    for (const CellTests::Test& test : cells.tests()) {
      const auto make = [&cells, number = registered_.size()]() -> testing::Test* {
        return new CellTest(cells, number);
      };
      registered_.push_back(testing::RegisterTest(test.suite.c_str(), test.name.c_str(), nullptr,
                                                  nullptr, __FILE__, __LINE__, make));
    }
  }

  void SetUp() override {
    std::vector<std::size_t> selected;
    for (std::size_t i = 0; i < registered_.size(); ++i) {
      if (registered_[i]->should_run()) selected.push_back(i);
    }
    cells_.start(selected);
  }

  void TearDown() override { cells_.stop(); }

 private:
  CellTests& cells_;
  std::vector<const testing::TestInfo*> registered_;
};

int run_tests(int argc, char** argv) {
  const auto golden_folder = start_program({AMP_REGRESS_PROGRAM, AMP_REGRESS_GOLDEN_FOLDER});
  testing::InitGoogleTest(&argc, argv);
  CellTests cells({argv, argv + argc}, golden_folder);
  if (cells.tests().empty()) return 0;
  testing::AddGlobalTestEnvironment(new SelectedCells(cells));
  const int status = RUN_ALL_TESTS();
  const bool filter_matched = testing::UnitTest::GetInstance()->test_to_run_count() > 0;
  // A shard may well be empty, but a filter that matches nothing must not pass.
  if (!filter_matched && std::getenv("GTEST_TOTAL_SHARDS") == nullptr) {
    throw std::invalid_argument("the filter matches no test; see --gtest_list_tests");
  }
  return status;
}

}  // namespace
}  // namespace amp_regress

int main(int argc, char** argv) {
  try {
    return amp_regress::run_tests(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << std::filesystem::path(argv[0]).filename().string() << ": " << error.what() << '\n';
    return 2;
  }
}
