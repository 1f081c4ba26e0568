// How long a fix is tried, what its rerun has shown, and how it ranks.
#pragma once

#include <vector>

#include "harness/diagnosis/causes/evidence.h"
#include "harness/diagnosis/fixes/fix.h"

namespace amp_regress {

/// Twice as far as the failure, and at least four. It is the loop's own `steps` where the user has
/// chosen those, or where only the loss can tell a cure.
int steps_to_verify(const TrainingLoop& loop, const Evidence& evidence);

/// Sets the trials to that length, unless the unchanged loop would pass so short a trial.
void settle_length(const Evidence& evidence, Trials& trials);

/// Whether each further trial would keep the user waiting. Work is counted in multiply-adds, and
/// not in seconds, so that the answer does not depend on the machine's load.
bool are_trials_costly(const Evidence& evidence);

double work_per_step(const Evidence& evidence);

/// Fills in the text that `settings` ran, and what their trial measured and left.
Fix verified(Fix fix, const Settings& settings, const Evidence& evidence, Trials& trials);

/// The search tries the cheapest changes first. This moves back those that leave a finding, those
/// that take most of the model out of 16 bits, and last of all fp32 throughout.
void rank_fixes(std::vector<Fix>& fixes, Precision precision);

}  // namespace amp_regress
