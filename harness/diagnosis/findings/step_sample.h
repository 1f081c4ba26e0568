// Where rounding takes a step away from the same step in fp32.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "harness/diagnosis/observed/observed_op.h"
#include "harness/diagnosis/observed/site_tracker.h"

namespace amp_regress {

/// A few values of one op's result, and which ops fed it.
struct SampledOp {
  Fault fault;
  std::vector<double> values;
  std::vector<std::size_t> sources;  ///< Places among the step's ops.
  double unit_roundoff = 0;          ///< Of the format that it rounded to; 0 if it did not.
  bool is_product = false;
  /// For a copy or a cast, which the fp32 run may not have: the error that it added.
  std::optional<double> own_error;
  std::string key;  ///< The same for this op in both runs.
};

using SampledOps = std::vector<SampledOp>;

/// Finds the first result that is far from `exact`, the same step from the same weights in fp32,
/// and from there goes back to the op that rounded.
std::optional<Fault> departure_of(const SampledOps& results, const SampledOps& exact);

class StepSample {
 public:
  void note(const ObservedOp& op, const SiteTracker& sites);
  [[nodiscard]] const SampledOps& ops() const { return results_; }

 private:
  SampledOps results_;
  struct Maker {
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;  ///< Keeps its address from being reused.
    std::size_t place = 0;
  };
  std::unordered_map<const void*, Maker> makers_;
};

}  // namespace amp_regress
