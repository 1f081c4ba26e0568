// The rules for mistakes in how a loop calls its scaler, optimiser and schedule.
#pragma once

#include "harness/diagnosis/causes/diagnose.h"

namespace amp_regress {

MaybeDiagnosis misused_scaler(const Evidence& evidence, Trials& trials);
MaybeDiagnosis scaled_twice(const Evidence& evidence, Trials& trials);
MaybeDiagnosis gradients_not_cleared(const Evidence& evidence, Trials& trials);
MaybeDiagnosis changed_while_scaled(const Evidence& evidence, Trials& trials);
MaybeDiagnosis scaler_state_lost(const Evidence& evidence, Trials& trials);
MaybeDiagnosis schedule_ahead(const Evidence& evidence, Trials& trials);

}  // namespace amp_regress
