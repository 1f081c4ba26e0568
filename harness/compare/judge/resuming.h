// Finds the step at which one run went on from another's checkpoint, and what did not come back.
#pragma once

#include <optional>
#include <vector>

#include "harness/compare/judge/paired_step.h"
#include "harness/compare/run_file.h"

namespace amp_regress {

/// The step of `whole` that begins with the weights of `first`. Where several do, as after a
/// skipped step, the batch and the optimiser's state decide.
std::optional<int> step_resumed_at(const StoredRun& whole, const TracedStep& first);

/// Another loss scale, or another count of steps towards the next.
std::optional<RunDifference> other_scaler(const PairedStep& step);

struct LostState {
  std::string name;  ///< Such as "the scaler".
  RunDifference difference;
};

/// For the step at which a run resumed. `whole` is the other run, and `number` that step in it.
std::vector<LostState> lost_state(const PairedStep& step, const StoredRun& whole, int number,
                                  bool is_b_resumed);

/// What a difference in that step or a later one says of the checkpoint, if anything.
std::optional<std::string> lost_state_behind(const RunDifference& difference);

}  // namespace amp_regress
