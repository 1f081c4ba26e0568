#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/trace/tolerance.h"
#include "harness/trace/trace.h"

namespace amp_regress {

/// The first place where a trace leaves its reference.
struct TraceDifference {
  int step = 0;
  std::string quantity;  ///< "loss", "gradient norm of features" and so on.
  std::string actual;
  std::string reference;
  std::string detail;  ///< The bound that was passed, or the module that moved most.
};

/// Bit for bit, over the steps and the final state.
std::optional<TraceDifference> first_difference(const Trace& actual, const Trace& reference);

/// Non-finite values by kind, events within their spread, numbers within their bounds.
std::optional<TraceDifference> first_difference(const Trace& actual, const Trace& reference,
                                                const Tolerance& tolerance);

/// "loss at step 3 is 1.5, golden has 1.25; ..." where `reference_name` is "golden".
std::string describe(const TraceDifference& difference, std::string_view reference_name);

/// "key old -> new" for each property that differs.
std::vector<std::string> changes_between(const Properties& before, const Properties& after);

}  // namespace amp_regress
