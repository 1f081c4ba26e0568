#pragma once

#include <optional>
#include <string>

#include "harness/diagnosis/causes/cause.h"
#include "harness/diagnosis/causes/evidence.h"

namespace amp_regress {

struct Diagnosis {
  Cause cause = Cause::none;
  std::string reason;
  std::optional<Fault> fault;
  bool is_first_finding = false;
};

/// Weighs the evidence, and settles what it leaves open by rerunning.
Diagnosis diagnose(const Evidence& evidence, Trials& trials);

}  // namespace amp_regress
