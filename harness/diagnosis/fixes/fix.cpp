#include "harness/diagnosis/fixes/fix.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/io/names.h"
#include "harness/io/wrap.h"

namespace amp_regress {
namespace {

std::string set_in(const std::string& lines) {
  std::string text;
  for (std::string& line : split(lines, '\n')) {
    if (line.ends_with('\r')) line.pop_back();
    if (!line.empty()) text += (line == " " ? "" : "       " + line) + '\n';
  }
  return text;
}

}  // namespace

std::string evidence_for(const Fix& fix) {
  const bool is_one = fix.verified_steps == 1;
  const char* const unit =
      fix.is_training ? (is_one ? "step" : "steps") : (is_one ? "forward pass" : "forward passes");
  std::string text = fmt::format("{} over {} {}{}{}{}.", fix.is_intercepted ? "Tried" : "Verified",
                                 fix.verified_steps, unit,
                                 fix.is_intercepted ? ", by intercepting the loop's calls" : "",
                                 fix.result.empty() ? "" : ": ", fix.result);
  std::vector<std::string> left;
  left.reserve(fix.remaining.size());
  for (const Finding& finding : fix.remaining) left.push_back(rule_that_allows(finding));
  return left.empty() ? text : fmt::format("{} It leaves {}.", text, fmt::join(left, ", and "));
}

std::string describe(const Fix& fix, const std::string& lead) {
  return wrapped(lead + fix.change, 2, lead.size()) + set_in(fix.pytorch) + set_in(fix.command) +
         set_in(fix.patch) + wrapped(evidence_for(fix), 2 + lead.size());
}

}  // namespace amp_regress
