#include "harness/arithmetic/vector_target.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <hwy/targets.h>

#include <cctype>
#include <cstdint>

#include "harness/io/input_error.h"

namespace amp_regress {
namespace {

/// Taken once, because choosing a target hides the others from Highway.
const std::vector<std::int64_t>& runnable_targets() {
  static const std::vector<std::int64_t> targets = hwy::SupportedAndGeneratedTargets();
  return targets;
}

std::string target_name(std::int64_t target) {
  std::string name = hwy::TargetName(target);
  for (char& letter : name) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return name;
}

}  // namespace

std::vector<std::string> vector_targets() {
  std::vector<std::string> names;
  for (const std::int64_t target : runnable_targets()) names.push_back(target_name(target));
  return names;
}

void use_vector_target(std::string_view name) {
  for (const std::int64_t target : runnable_targets()) {
    if (target_name(target) == name) {
      hwy::SetSupportedTargetsForTest(target);
      return;
    }
  }
  throw InputError(fmt::format("vector target '{}' is not available; this build and CPU have: {}",
                               name, fmt::join(vector_targets(), ", ")));
}

}  // namespace amp_regress
