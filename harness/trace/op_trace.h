#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace amp_regress {

/// One op that computed floating-point values, and a digest of them.
struct OpRecord {
  std::string op;  ///< With its results' types and shapes, and the backward node if there is one.
  std::uint64_t digest = 0;

  bool operator==(const OpRecord&) const = default;
};

struct OpTrace {
  int first_step = 0;  ///< Above 0 after a resume.
  std::vector<std::vector<OpRecord>> steps;
};

std::string op_trace_text(const OpTrace& trace);
OpTrace parse_op_trace(std::string_view text, const std::string& file);

/// A sentence on the first op that differs, in the steps that both recorded.
std::optional<std::string> first_differing_op(const OpTrace& a, const OpTrace& b);

}  // namespace amp_regress
