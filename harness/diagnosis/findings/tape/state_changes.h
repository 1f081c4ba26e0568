// How a step changes the 16-bit tensors that outlive it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "harness/diagnosis/findings/finding.h"
#include "harness/diagnosis/findings/tape/tape.h"

namespace amp_regress {

/// One rounding on the way from a state's old values to its new ones.
struct StateChange {
  const TapeOp* op = nullptr;
  double growth = 1;  ///< The factor by which a warm-up will yet enlarge the changes.
  /// Sums of magnitudes over the sample: of the exact changes, and of those that changed nothing.
  double wanted = 0;
  double lost = 0;
  double lost_for_good = 0;  ///< The part of `lost` that would be lost after that growth too.
  double largest_lost = 0;
  double count = 0;  ///< Of the exact changes that are not 0.
  /// Sums of squares: of the exact changes, of their errors, and of the errors that fp32 would
  /// make.
  double squares = 0;
  double error = 0;
  double error_in_fp32 = 0;
  /// Its fp32 source is kept. That is how master weights begin, but they begin only once.
  bool keeps_source = false;
  std::optional<double> decay;  ///< The factor, where the op only multiplies the state by one.

  /// Adds one place of the sample.
  void add(double before, double exact, double after);
  [[nodiscard]] Effect effect(std::string subject, std::string_view state) const;
};

struct StateChanges {
  const TapeValue* state = nullptr;  ///< As the step found it.
  std::vector<StateChange> changes;
  /// For a slow average: all its ops together, which nearly cancel.
  StateChange net;

  /// That of `op`, in the module that owns the state.
  [[nodiscard]] Site site_of(const TapeOp& op) const;
};

/// A state is changed in place, by copying a result back, or by putting a result in its stead.
/// Roundings that are stochastic, or whose remainder is kept, are left out.
/// `rate_growth` is the `growth` of the changes to trained weights.
std::vector<StateChanges> state_changes_in(const Tape& tape, double rate_growth);

}  // namespace amp_regress
