// The findings that one step's twins cannot show, each in the file of that name: what a state or a
// sum loses, which values and constants collapse, and what is as wrong in fp32.
#pragma once

#include <vector>

#include "harness/diagnosis/findings/tally.h"
#include "harness/diagnosis/findings/tape/state_changes.h"
#include "harness/diagnosis/findings/tape/tape.h"

namespace amp_regress {

/// A tape, and what several detectors need to know of it.
struct ExaminedStep {
  ExaminedStep(const Tape& linked, double growth)
      : tape(linked), rate_growth(growth), states(state_changes_in(linked, growth)) {}

  const Tape& tape;
  double rate_growth;  ///< As `WarmUp::growth` gives it.
  std::vector<StateChanges> states;
};

inline Reach reach_from(const TapeOp& op) { return op.leaves_shadow ? Reach::part : Reach::all; }

void find_lost_gradients(const ExaminedStep& step, Tally& tally);
void find_lost_updates(const ExaminedStep& step, Tally& tally);
void find_merged_values(const ExaminedStep& step, Tally& tally);
void find_long_sums(const ExaminedStep& step, Tally& tally);
void find_lost_constants(const ExaminedStep& step, Tally& tally);

}  // namespace amp_regress
