#include "harness/diagnosis/findings/gradient_underflow.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr Rule underflow_rule{FindingKind::lost_gradients, Cause::scale_too_low,
                              Persistence::lasting,
                              /*needs_most_calls=*/true};

constexpr std::size_t most_waiting = 20'000;

}  // namespace

void GradientUnderflow::note(const ObservedOp& op, const SiteTracker& sites, double loss_scale,
                             Readings& readings) {
  std::vector<at::Tensor> exact;
  for (std::size_t i = 0; i < op.outputs().size() && waiting_.size() < most_waiting; ++i) {
    const Operand& output = op.outputs()[i];
    if (output.tensor.scalar_type() != at::kHalf) continue;
    const at::Tensor kept = output.tensor.count_nonzero();
    Gradient gradient{.fault = {.site = sites.site_without_owner(op),
                                .kind = FaultKind::flushed_to_zero,
                                .result = {.name = "result", .dtype = "fp16"},
                                .limit = largest_value_of(at::kHalf),
                                .loss_scale = loss_scale}};
    if (!readings.defers(kept) && kept.item<std::int64_t>() == output.tensor.numel()) {
      gradients_ += static_cast<double>(output.tensor.numel());
    } else {
      if (exact.empty()) exact = op.outputs_in(at::kFloat);
      if (exact.empty()) return;
      const at::Tensor sizes = exact[i].abs().to(at::kFloat);
      const at::Tensor lost = sizes.masked_fill(output.tensor != 0, 0);
      gradient.statistics = readings.all_of(at::stack(
          {kept.to(at::kFloat), lost.count_nonzero().to(at::kFloat), lost.sum(), sizes.sum(),
           lost.max(), (lost / sizes.max()).norm() / (sizes / sizes.max()).norm()}));
    }
    waiting_.push_back(std::move(gradient));
  }
}

void GradientUnderflow::judge(Tally& tally) {
  for (auto& [fault, statistics] : std::exchange(waiting_, {})) {
    double magnitude = 0;
    if (!statistics.empty()) {
      const double flushed = statistics[1];
      const double nonzero = statistics[0] + flushed;
      if (nonzero == 0 || !std::isfinite(statistics[3])) continue;
      gradients_ += nonzero;
      flushed_ += flushed;
      magnitude = statistics[2] / statistics[3];
      fault.share = flushed / nonzero;
      fault.reference = statistics[4];
    }
    if (!flush_ && magnitude > thresholds::harmful_flush) flush_ = fault;
    if (!(magnitude >= thresholds::ruinous_flush) || fault.loss_scale >= thresholds::ample_scale) {
      tally.note_sound(underflow_rule, fault.site);
      continue;
    }
    const std::string text =
        fmt::format("{} of this gradient underflows to zero in fp16, at a loss scale of {:g}",
                    percent(magnitude), fault.loss_scale);
    tally.note_damage(underflow_rule,
                      {.site = fault.site,
                       .size = magnitude,
                       .text = text,
                       .fault = fault,
                       .effect = {.error = statistics[5], .subject = "this op's gradients"},
                       .reach = Reach::all});
  }
}

std::optional<double> GradientUnderflow::share() const {
  if (gradients_ == 0) return std::nullopt;
  return flushed_ / gradients_;
}

}  // namespace amp_regress
