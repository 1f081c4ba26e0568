// In inference, a state that one forward pass hands to the next gathers the roundings of them all,
// as a recurrent model's does. So the shadow stays on while its error grows.
#pragma once

#include <vector>

#include "harness/diagnosis/shadow/twins.h"

namespace amp_regress {

class CarriedState {
 public:
  /// Once the step's measurements have been read. The first step that is not followed ends it.
  void end_step(bool is_followed, Twins& twins, const CodePlaces& places);

  [[nodiscard]] bool is_drifting() const { return is_drifting_; }

 private:
  std::vector<double> errors_;  ///< The largest of any such state, after each step.
  bool is_drifting_ = true;
};

}  // namespace amp_regress
