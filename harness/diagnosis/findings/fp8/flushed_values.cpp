// Most of a tensor becomes zero in fp8: an outlier has set its scale, or the scale is too low.
//
// An outlier is most of its tensor's norm, so that measures nothing. Each row and each column is
// held to its own size instead.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include "harness/diagnosis/findings/fp8/measurements.h"
#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr Rule forward_outlier_rule{FindingKind::flushed_values, Cause::fp8_outliers,
                                    Persistence::once};
// Late in training, the few examples that are still wrong are outliers among the gradients.
constexpr Rule backward_outlier_rule{FindingKind::flushed_values, Cause::fp8_outliers,
                                     Persistence::from_the_start};
// Delayed scaling starts from a scale of 1.
constexpr Rule low_scale_rule{FindingKind::flushed_values, Cause::fp8_stale_scale};

// Scales are rounded to powers of two, and some leave a margin.
constexpr double widest_margin = 16;

// The share of its size that the average line along `axis` loses.
at::Tensor loss_by_line(const at::Tensor& sizes, const at::Tensor& lost, std::int64_t axis) {
  return (lost.sum(axis) / sizes.sum(axis)).nanmean();
}

// The lines of a softmax have equal sums, and those of its gradient sum to zero. Their small
// entries are meant to count for little, even where they fill a whole line of the other axis.
at::Tensor has_softmax_lines(const at::Tensor& values, const at::Tensor& sizes, std::int64_t axis) {
  constexpr double tolerance = 0.02;
  const at::Tensor sums = values.sum(axis);
  const at::Tensor common = sums.mean() * (values.min() >= 0);
  return (sums - common).abs().sum() < tolerance * sizes.sum();
}

void judge_flush(std::span<const float> numbers, Format format, const Site& site, Tally& tally) {
  const Rule& outlier_rule =
      site.phase == Phase::forward ? forward_outlier_rule : backward_outlier_rule;
  const bool is_harmful = !numbers.empty() && numbers[0] >= thresholds::harmful_flushed_count &&
                          numbers[1] >= thresholds::harmful_flushed_size;
  const bool has_outlier = is_harmful && numbers[2] * widest_margin >= largest_of(format);
  if (!has_outlier) tally.note_sound(outlier_rule, site);
  if (!is_harmful || has_outlier) tally.note_sound(low_scale_rule, site);
  if (!is_harmful) return;
  const std::string why =
      has_outlier
          ? fmt::format("they share their scale with an outlier {:.2g} times their size",
                        numbers[2] / numbers[3])
          : fmt::format("their scale is {:.2g} times too low", largest_of(format) / numbers[2]);
  tally.note_damage(has_outlier ? outlier_rule : low_scale_rule,
                    {.site = site,
                     .size = numbers[0],
                     .text = fmt::format("{} of these values become zero in {}, because {}",
                                         percent(numbers[0]), name_of(format), why),
                     .effect = {.on = made_in(site.phase),
                                .error = numbers[4],
                                .subject = "on average, the rows or columns"}});
}

// Several times quicker than count_nonzero, which looks at one value at a time.
std::int64_t zeros_in_fp8(const at::Tensor& narrow) {
  const at::Tensor dense = narrow.is_non_overlapping_and_dense() ? narrow : narrow.contiguous();
  const std::span bytes(static_cast<const std::uint8_t*>(dense.const_data_ptr()), dense.numel());
  return std::ranges::count_if(bytes, [](std::uint8_t bits) { return (bits & 0x7fU) == 0; });
}

}  // namespace

Fp8Measurement measure_flushed_values(const at::Tensor& wide, const at::Tensor& narrow,
                                      bool may_wait) {
  const Format format = storage_of(narrow.scalar_type());
  Fp8Measurement measurement{
      .judge = [format](std::span<const float> numbers, const Site& site, Tally& tally) {
        judge_flush(numbers, format, site, tally);
      }};
  if (wide.dim() == 0) return measurement;
  if (may_wait) {
    const auto kept = static_cast<double>(narrow.numel() - zeros_in_fp8(narrow));
    const double most_kept = 1 - thresholds::harmful_flushed_count;
    if (kept > most_kept * static_cast<double>(wide.numel())) return measurement;
    if (kept > most_kept * nonzeros_in(wide)) return measurement;
  }
  const at::Tensor values = wide.to(at::kFloat).reshape({-1, wide.size(-1)});
  const at::Tensor sizes = values.abs();
  const at::Tensor lost = sizes * (computable(narrow).reshape(values.sizes()) == 0);
  const at::Tensor flushed = lost.count_nonzero().to(at::kFloat);
  const at::Tensor rows_count = ~has_softmax_lines(values, sizes, 0);
  const at::Tensor columns_count = ~has_softmax_lines(values, sizes, 1);
  // A tensor that loses much of its whole size has lost it along both axes.
  const auto share_of = [&](const at::Tensor& whole, const at::Tensor& part) {
    return at::stack({loss_by_line(whole, part, 1) * rows_count,
                      loss_by_line(whole, part, 0) * columns_count, part.sum() / whole.sum()})
        .max();
  };
  const at::Tensor largest = sizes.max();
  measurement.numbers = at::stack(
      {flushed / sizes.count_nonzero(), share_of(sizes, lost), largest, lost.sum() / flushed,
       share_of((sizes / largest).square(), (lost / largest).square()).sqrt()});
  return measurement;
}

}  // namespace amp_regress
