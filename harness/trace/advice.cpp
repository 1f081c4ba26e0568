#include "harness/trace/advice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "harness/io/input_error.h"
#include "harness/trace/comparison.h"
#include "harness/trace/golden.h"

namespace amp_regress {
namespace {

// Over the steps at which both are finite. An overflow in one alone shows against the tolerance.
std::string largest_distance(const Trace& a, const Trace& b, double StepRecord::* quantity) {
  std::optional<double> largest;
  for (std::size_t i = 0; i < std::min(a.steps.size(), b.steps.size()); ++i) {
    const double ours = a.steps[i].*quantity;
    const double theirs = b.steps[i].*quantity;
    if (!std::isfinite(ours) || !std::isfinite(theirs)) continue;
    largest = std::max(largest.value_or(0), relative_distance(ours, theirs));
  }
  return largest ? fmt::format("off by up to {:.2g}", *largest) : "never finite in both";
}

}  // namespace

std::string advice_from_golden(const Trace& trace, const std::filesystem::path& file) {
  std::optional<Golden> golden;
  try {
    golden = load_golden(file);
  } catch (const InputError& error) {
    return fmt::format("no advice: {}", error.what());
  }
  if (!golden) return "";
  const std::string name = file.filename().string();
  const auto difference = first_difference(trace, golden->trace, golden->tolerance);
  return fmt::format("advice, against the golden of {}: loss {}, gradient norm {}; {}",
                     name.substr(0, name.find('.')),
                     largest_distance(trace, golden->trace, &StepRecord::loss),
                     largest_distance(trace, golden->trace, &StepRecord::grad_norm),
                     difference ? fmt::format("beyond its tolerance from step {}", difference->step)
                                : "within its tolerance");
}

}  // namespace amp_regress
