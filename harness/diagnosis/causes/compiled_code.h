#pragma once

#include "harness/diagnosis/causes/diagnose.h"

namespace amp_regress {

/// If the loop is sound once its compiled code rounds as eager code does, then compiling is the
/// cause, and `diagnosis` says how the damage shows. Otherwise it comes back as it is.
Diagnosis with_compiler_blamed(Diagnosis diagnosis, const Evidence& evidence, Trials& trials);

}  // namespace amp_regress
