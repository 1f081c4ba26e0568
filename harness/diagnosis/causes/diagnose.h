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

/// Whether the first run has shown that fp32 holds the value at fault, and the control has been
/// spared so far.
bool needs_no_control(const Evidence& evidence, const Trials& trials);

/// Weighs the evidence, and settles what it leaves open by rerunning.
Diagnosis diagnose(const Evidence& evidence, Trials& trials);

}  // namespace amp_regress
