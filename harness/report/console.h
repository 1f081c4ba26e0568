#pragma once

#include <cstdint>
#include <ostream>

#include "harness/report/run_report.h"
#include "harness/report/wording.h"

namespace amp_regress {

enum class Style : std::uint8_t {
  plain,   ///< For a pipe or a file.
  colour,  ///< For a terminal.
};

/// Colour on a terminal, unless NO_COLOR is set.
Style style_for(int descriptor);

/// What changed since the baseline, one matrix per scenario, each failure, and the closing line.
void print_report(std::ostream& out, const RunReport& report, Style style);

}  // namespace amp_regress
