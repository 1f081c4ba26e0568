#pragma once

#include "harness/diagnosis/cause.h"

namespace amp_regress {

/// Tries each change that could bear on the cause, and fills in `fixes` and `tried_in_vain`.
void search_for_fixes(const Evidence& evidence, const Diagnosis& diagnosis, Trials& trials,
                      Explanation& explanation);

}  // namespace amp_regress
