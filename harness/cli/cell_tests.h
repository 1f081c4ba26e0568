// The cells as the tests of a test framework. It names none, so that a project can bring its own
// build of GoogleTest.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace amp_regress {

class CellTests {
 public:
  struct Test {
    std::string suite;  ///< The scenario.
    std::string name;   ///< device_precision_guard_scaler
    std::string cell;
    bool emulated = true;
  };

  struct Result {
    std::string skip_reason;
    std::string failure;
    std::vector<std::string> notes;
  };

  /// Takes our options, such as --emulate. After --help it has no tests. Throws InputError.
  CellTests(std::vector<char*> arguments, const std::filesystem::path& golden_folder);
  ~CellTests();
  CellTests(const CellTests&) = delete;
  CellTests& operator=(const CellTests&) = delete;

  [[nodiscard]] const std::vector<Test>& tests() const { return tests_; }

  /// Starts these tests together, so that they share workers and controls.
  void start(const std::vector<std::size_t>& selected);
  Result wait_for(std::size_t test);
  void stop();

 private:
  struct Suite;
  std::unique_ptr<Suite> suite_;
  std::vector<Test> tests_;
};

}  // namespace amp_regress
