// Values that lie beyond fp8's range once they are scaled, and are saturated. A scale that comes
// from the tensor itself never lets that happen.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>

#include "harness/diagnosis/findings/fp8/measurements.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr Rule lasting_clip_rule{FindingKind::clipped_values, Cause::fp8_stale_scale};
constexpr Rule ruinous_clip_rule{FindingKind::clipped_values, Cause::fp8_stale_scale,
                                 Persistence::once};

void judge_clipping(std::span<const float> numbers, Format format, const Site& site, Tally& tally) {
  const double lost = numbers.empty() ? 0 : numbers[0];
  if (!(lost >= thresholds::harmful_clip)) return tally.note_sound(lasting_clip_rule, site);
  const Finding finding{
      .site = site,
      .size = lost,
      .text =
          fmt::format("{} of these values are clipped to {:g}, the largest in {}, which changes "
                      "the tensor by {}; its scale is {:.3g} times too high",
                      percent(numbers[1]), largest_of(format), name_of(format), percent(lost),
                      numbers[2] / largest_of(format)),
      .effect = {.on = made_in(site.phase),
                 .error = lost,
                 .subject = "these values",
                 .cure = "without the clipping"}};
  tally.note_damage(lasting_clip_rule, finding);
  if (lost >= thresholds::ruinous_clip && site.phase == Phase::forward) {
    tally.note_damage(ruinous_clip_rule, finding);
  }
}

}  // namespace

Fp8Measurement measure_clipped_values(const Operand& wide, Format format, bool may_wait) {
  Fp8Measurement measurement{
      .judge = [format](std::span<const float> numbers, const Site& site, Tally& tally) {
        judge_clipping(numbers, format, site, tally);
      }};
  const double limit = largest_of(format);
  if (may_wait && wide.range().largest() * (1 - thresholds::harmful_clip) <= limit)
    return measurement;
  const at::Tensor sizes = wide.tensor.abs().to(at::kFloat);
  const at::Tensor largest = sizes.max();
  const at::Tensor excess = (sizes - limit).clamp_min_(0);
  // Squares of what a stale scale gives may not fit fp32.
  measurement.numbers = at::stack({(excess / largest).norm() / (sizes / largest).norm(),
                                   excess.count_nonzero().to(at::kFloat) / sizes.numel(), largest});
  return measurement;
}

}  // namespace amp_regress
