// The rules for a value that is not finite, or does not fit its format.
#pragma once

#include "harness/diagnosis/causes/diagnose.h"

namespace amp_regress {

MaybeDiagnosis nonfinite_beforehand(const Evidence& evidence, Trials& trials);
MaybeDiagnosis unfit_number(const Evidence& evidence, Trials& trials);
MaybeDiagnosis overflowing_gradients(const Evidence& evidence, Trials& trials);
MaybeDiagnosis poisoned_buffers(const Evidence& evidence, Trials& trials);
MaybeDiagnosis nonfinite_result(const Evidence& evidence, Trials& trials);

Diagnosis overflow_diagnosis(const Fault& fault);

}  // namespace amp_regress
