// The answer of `explain`, and its two forms: a screen of text, and explain.json.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/causes/cause.h"
#include "harness/diagnosis/findings/finding.h"
#include "harness/diagnosis/fixes/fix.h"
#include "harness/diagnosis/observed/fault.h"
#include "harness/diagnosis/shadow/measured.h"
#include "harness/diagnosis/watch/headroom.h"
#include "harness/trace/cell_name.h"
#include "harness/trace/divergence.h"

namespace amp_regress {

/// What the user's code threw.
struct RaisedError {
  std::string type;  ///< Empty for C++.
  std::string text;
  CallSite code;
};

struct Explanation {
  std::string id;
  std::string gpu;  ///< As the driver names it.
  bool emulated = true;
  Precision precision = Precision::fp32;
  Outcome outcome = Outcome::healthy;  ///< Of the trace alone. `judge` has the last word.
  int steps = 0;
  bool is_command = false;
  bool is_training = true;  ///< Else each step is a forward pass.
  int ranks = 1;
  bool interrupted = false;
  std::optional<bool> reproduced;        ///< Whether what a recording shows came again.
  std::optional<double> backing_off_at;  ///< The scale, while every step so far was skipped.
  std::optional<std::string> unseen;     ///< Why the training was not seen.
  std::vector<std::string> not_checked;  ///< Smaller gaps in what was seen.
  std::optional<Fault> first_fault;
  std::optional<Fault> allowed;   ///< The first that the allow list set aside.
  std::vector<Finding> findings;  ///< Worst first.
  std::vector<Finding> allowed_findings;
  std::string measure = "loss";          ///< What `losses` compares.
  std::optional<LossComparison> losses;  ///< Empty without a healthy control.
  std::optional<RaisedError> error;
  Cause cause = Cause::none;
  std::string reason;              ///< The cause in a sentence or two, with its evidence.
  bool reason_is_finding = false;  ///< It has the words of the first, which stands above it.
  bool searched_for_fixes = false;
  std::vector<Fix> fixes;       ///< Cheapest first.
  std::optional<Fix> upstream;  ///< Its patch is to the library that holds the fault.
  std::vector<std::string> tried_in_vain;
  Headroom headroom;
  Measured measured;  ///< Its gaps count among `not_checked`.
  std::vector<std::string> unemulated_ops;
  std::vector<std::string> notes;  ///< What the answer does not cover.
  int first_step = 0;
  std::vector<StepRecord> own_steps;  ///< For the page's curves.
  std::vector<StepRecord> control_steps;
  double seconds_to_locate = 0;
  double seconds = 0;
};

/// Those of `not_checked`, and those of the shadow.
std::vector<std::string> all_not_checked(const Explanation& explanation);

/// What happened, where, why, and what to do.
std::string describe(const Explanation& explanation);

/// The same with the op's tensors, every finding, the headroom, and the fixes that failed.
std::string describe_in_detail(const Explanation& explanation);

/// Either of those without its heading, for a script's verdict.
std::string summarize(const Explanation& explanation, bool in_detail);

/// A line for each thing that was not emulated, allowed or not checked, and for each note.
std::string describe_notes(const Explanation& explanation);

std::string explanation_json(const Explanation& explanation);

}  // namespace amp_regress
