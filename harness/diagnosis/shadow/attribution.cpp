#include "harness/diagnosis/shadow/attribution.h"

#include <algorithm>
#include <cmath>

#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

// `blame` has only its inherited shares so far.
void note_lost_digits(const Attribution& result, const Blame& blame, CodePlaces& places) {
  CodePlace& place = places[result.place];
  const bool takes_nats = place.role == Role::exponential || place.role == Role::softmax;
  const Blame* const input = result.sources->empty() ? nullptr : result.sources->front().get();
  // Later calls tell nothing, since training may move one side by less than a rounding.
  if (!place.shows_disagreement) {
    constexpr double same = thresholds::same_in_fp32 * thresholds::same_in_fp32;
    const bool is_one =
        result.from_one != nullptr && result.from_one->error() < same * std::min(blame.error, same);
    const bool is_exponential_of_zero =
        place.role == Role::exponential && input != nullptr && input->size < same * input->error;
    place.shows_disagreement = is_one || is_exponential_of_zero;
  }
  for (const Share& share : blame.shares) {
    if (share.has_passed_layer) continue;
    Origin& origin = places.origin(share.origin);
    double noise = std::sqrt(share.part / std::max(blame.size, blame.error));
    // In nats, an absolute error is a relative error of the probabilities.
    if (takes_nats && input != nullptr) noise = std::sqrt(input->error * share.part / blame.error);
    if (place.role == Role::logarithm) noise = std::sqrt(share.part);
    const DigitLoss loss = *place.shows_disagreement ? DigitLoss::disagreement
                           : noise >= thresholds::lost_digits && !origin.is_layer
                               ? DigitLoss::cancellation
                               : DigitLoss::none;
    if (loss <= origin.loss) continue;
    origin.loss = loss;
    origin.lost_at = result.place;
    origin.noise = std::min(noise, 1.0);
  }
}

}  // namespace

Blame blame_for(const Attribution& result, CodePlaces& places) {
  Blame blame{.error = result.written * result.whole->error(),
              .size = result.written * result.whole->size()};
  const auto weight_of = [&](const Source& source) {
    return result.adds ? source->error : std::pow(source->relative_error(), 2);
  };
  double weights = 0;
  double worst_input = 0;
  for (const Source& source : *result.sources) {
    weights += weight_of(source);
    worst_input = std::max(worst_input, source->relative_error());
  }
  const double own = result.own == nullptr ? 0 : result.written * result.own->error();
  double inherited = weights > 0 ? std::max(0.0, blame.error - own) : 0;
  // The two may cancel in part, as in (w + delta) - delta, and then both are to blame for the rest.
  if (result.adds && own > blame.error) inherited = blame.error * weights / (weights + own);
  for (const Source& source : *result.sources) {
    if (inherited > 0) blame.add_shares(*source, inherited * weight_of(source) / weights);
  }
  CodePlace& place = places[result.place];
  // A backward pass may work out a regression's residuals, or attention's probabilities, anew.
  const bool may_magnify = (place.site.phase == Phase::forward && !result.is_residual) ||
                           place.role == Role::residual_loss || place.role == Role::exponential;
  if (inherited > 0 && blame.size > 0 && may_magnify) {
    const double gain = std::sqrt(inherited / blame.size) / worst_input;
    if (gain >= thresholds::notable_gain) blame.note_gain(result.place, gain);
  }
  if (may_magnify) note_lost_digits(result, blame, places);
  for (Share& share : blame.shares) {
    share.has_passed_layer |= result.is_layer && share.origin != place.origin;
  }
  if (own > 0) {
    blame.add_share(
        {.origin = place.origin, .place = result.place, .part = blame.error - inherited});
    if (result.own->roots[0] > place.own_error) {
      place.own_error = result.own->roots[0];
      place.size = result.own->roots[1];
    }
  }
  if (result.rest && result.written < 1) {
    blame.add_shares(*result.rest, result.rest->error);
    blame.error += result.rest->error;
    blame.size += result.rest->size;
  }
  return blame;
}

}  // namespace amp_regress
