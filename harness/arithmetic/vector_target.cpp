#include "harness/arithmetic/vector_target.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <hwy/targets.h>

#include <cctype>
#include <cstdint>

#include "harness/arithmetic/bf16_instructions.h"
#include "harness/io/input_error.h"

namespace amp_regress {
namespace {

struct Target {
  std::string name;
  std::int64_t highway = 0;
  bool bf16_instructions = false;
};

std::string target_name(std::int64_t target) {
  std::string name = hwy::TargetName(target);
  for (char& letter : name) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return name;
}

std::vector<Target> find_targets() {
  std::vector<Target> targets;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    targets.push_back({.name = target_name(target), .highway = target});
    if (target == HWY_AVX3 && internal::has_bf16_instructions()) {
      targets.insert(targets.end() - (internal::uses_bf16_instructions() ? 1 : 0),
                     {.name = "avx3_bf16", .highway = target, .bf16_instructions = true});
    }
  }
  return targets;
}

/// Taken once, because choosing a target hides the others from Highway.
const std::vector<Target>& runnable_targets() {
  static const std::vector<Target> targets = find_targets();
  return targets;
}

}  // namespace

std::vector<std::string> vector_targets() {
  std::vector<std::string> names;
  for (const Target& target : runnable_targets()) names.push_back(target.name);
  return names;
}

void use_vector_target(std::string_view name) {
  for (const Target& target : runnable_targets()) {
    if (target.name == name) {
      hwy::SetSupportedTargetsForTest(target.highway);
      internal::use_bf16_instructions(target.bf16_instructions);
      return;
    }
  }
  throw InputError(fmt::format("vector target '{}' is not available; this build and CPU have: {}",
                               name, fmt::join(vector_targets(), ", ")));
}

}  // namespace amp_regress
