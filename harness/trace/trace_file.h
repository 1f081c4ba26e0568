#pragma once

#include <string>
#include <string_view>

#include "harness/trace/trace.h"

namespace amp_regress {

std::string trace_text(const Trace& trace);

/// Throws an InputError that names `file` for a truncated, altered, foreign or newer trace.
Trace parse_trace(std::string_view text, const std::string& file);

}  // namespace amp_regress
