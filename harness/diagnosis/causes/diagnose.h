#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "harness/diagnosis/causes/cause.h"
#include "harness/diagnosis/causes/evidence.h"

namespace amp_regress {

struct Diagnosis {
  Cause cause = Cause::none;
  std::string reason;
  std::optional<Fault> fault;
  bool is_first_finding = false;
};

/// What a rule gives: nothing if it does not apply.
using MaybeDiagnosis = std::optional<Diagnosis>;

/// "head.weight" for the state's "model.head.weight".
inline std::string_view tensor_name(const std::string& state_name) {
  return std::string_view(state_name).substr(state_name.find('.') + 1);
}

/// Whether the first run has shown that fp32 holds the value at fault, and the control has been
/// spared so far.
bool needs_no_control(const Evidence& evidence, const Trials& trials);

/// Weighs the evidence, and settles what it leaves open by rerunning.
Diagnosis diagnose(const Evidence& evidence, Trials& trials);

}  // namespace amp_regress
