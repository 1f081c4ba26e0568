#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <iostream>

#include "harness/arithmetic/calibration.h"
#include "harness/cli/commands.h"
#include "harness/io/files.h"

namespace amp_regress {

int calibrate_against(const std::string& file) {
  constexpr std::size_t rows_shown = 5;
  const Capture capture = parse_capture(read_file(file), file);
  const Calibration calibration = calibrate(capture);
  const std::span differences(calibration.differences);
  std::cout << fmt::format("{}: emulated {}, {}\n", file, capture.profile->name,
                           describe(capture.arithmetic));
  for (const auto& row : differences.first(std::min(rows_shown, differences.size()))) {
    std::cout << fmt::format("  line {}: captured {:08x} ({}), emulated {:08x} ({})\n", row.line,
                             row.captured, std::bit_cast<float>(row.captured), row.emulated,
                             std::bit_cast<float>(row.emulated));
  }
  std::cout << fmt::format("{} of {} rows differ\n", differences.size(), calibration.rows);
  return differences.empty() ? exit_passed : exit_failed;
}

}  // namespace amp_regress
