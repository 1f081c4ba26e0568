#pragma once

#include <cstdint>
#include <ostream>

#include "harness/report/run_report.h"

namespace amp_regress {

enum class Style : std::uint8_t {
  plain,   ///< For a pipe or a file.
  colour,  ///< For a terminal.
};

/// Colour on a terminal, unless NO_COLOR is set.
Style style_for(int descriptor);

/// One matrix per scenario, then each failure, then the closing line.
void print_report(std::ostream& out, const RunReport& report, Style style);

/// Why a cell failed and what to type next, a line each, indented.
std::string failure_text(const Verdict& cell);

/// Names the matrix ops that ran without the GPU's arithmetic; empty if there were none.
std::string unemulated_ops_text(const Trace& trace);

}  // namespace amp_regress
