#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/diagnosis/explanation.h"
#include "harness/report/run_page.h"

namespace amp_regress {

/// All lines of a source file; none if it cannot be read.
using LinesOf = std::function<std::vector<std::string>(std::string_view file)>;

RunPage page_of(const Explanation& explanation, const LinesOf& lines_of);

}  // namespace amp_regress
