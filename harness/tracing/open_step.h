#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <vector>

#include "harness/compare/traced_step.h"
#include "harness/diagnosis/observed/source_line.h"

namespace amp_regress {

/// The step that is being traced. What a later micro-batch gives at a place is added to what the
/// first one gave there.
class OpenStep {
 public:
  /// Sketches `real`, or its `twin` if that is defined, times `factor`. Returns the probe's number.
  int add(Probe probe, const at::Tensor& real, const at::Tensor& twin, double factor = 1);
  /// The calls at each site count from 0 again.
  void begin_pass() { turns_.clear(); }
  /// With the file's name as it is shown, and the text of the line.
  ProbeSite site_at(const SourceLine& source);

  [[nodiscard]] TracedStep& step() { return step_; }
  TracedStep close();

 private:
  TracedStep step_;
  std::unordered_map<std::uint64_t, int> numbers_;
  std::unordered_map<std::uint64_t, int> turns_;
  std::map<std::pair<const char*, int>, ProbeSite> lines_;
};

}  // namespace amp_regress
