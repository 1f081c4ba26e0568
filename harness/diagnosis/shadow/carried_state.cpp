#include "harness/diagnosis/shadow/carried_state.h"

#include <algorithm>

#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

// What a cache inherits from the layers before it does not add up.
bool is_carried(const Twin& twin, const CodePlaces& places) {
  if (twin.is_constant || !twin.blame || twin.blame->shares.empty()) return false;
  const Share& share = twin.blame->shares[0];
  return 2 * share.part >= twin.blame->error && !places.origin(share.origin).is_layer;
}

}  // namespace

void CarriedState::end_step(bool is_followed, Twins& twins, const CodePlaces& places) {
  constexpr std::size_t most_steps = 1024;
  is_drifting_ = is_drifting_ && is_followed && errors_.size() < most_steps;
  if (!is_drifting_) return;
  double error = 0;
  twins.keep_if([&](const Twin& twin) {
    if (is_carried(twin, places)) error = std::max(error, twin.blame->relative_error());
    return true;
  });
  errors_.push_back(error);
  const double halfway = errors_[(errors_.size() - 1) / 2];
  is_drifting_ = errors_.size() == 1 || error > thresholds::drifting_growth * halfway;
}

}  // namespace amp_regress
