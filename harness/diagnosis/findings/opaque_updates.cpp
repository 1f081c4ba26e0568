#include "harness/diagnosis/findings/opaque_updates.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/op_hook.h"
#include "harness/dispatch/tensor_elements.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr Rule opaque_update_rule{FindingKind::lost_updates, Cause::updates_rounded_away,
                                  Persistence::beyond_the_start};
constexpr std::int64_t weights_in_sample = 1 << 14;

// An odd step, so that the sample is not a few columns of a matrix.
at::Tensor evenly_sampled(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.reshape({-1});
  return flat.slice(0, 0, flat.numel(), (flat.numel() / weights_in_sample) | 1);
}

struct UpdateLoss {
  double share = 0;
  double wanted = 0;  ///< The mean size of an update.
};

// The weights nearest to 0 have the finest spacing, so their changes show the size of an update.
// Stochastic rounding also leaves most weights as they are, but moves them as far on average.
std::optional<UpdateLoss> loss_between(const at::Tensor& before, const at::Tensor& after) {
  constexpr std::int64_t fewest_probes = 8;
  if (before.numel() < 8 * fewest_probes) return {};
  const at::Tensor changes = (after - before).abs();
  const std::int64_t probes = std::max(fewest_probes, before.numel() / 256);
  const at::Tensor nearest = std::get<1>(before.abs().topk(probes, 0, /*largest=*/false));
  const auto wanted = changes.index_select(0, nearest).mean().item<double>();
  const auto made = changes.mean().item<double>();
  if (!(wanted > 0) || !std::isfinite(made)) return {};
  const auto unchanged = changes.eq(0).to(at::kDouble).mean().item<double>();
  return UpdateLoss{.share = std::min(unchanged, 1 - made / wanted), .wanted = wanted};
}

double share_that_loses(const at::Tensor& weights, double update) {
  const at::Tensor updated = (weights.to(at::kFloat) + update).to(weights.scalar_type());
  return updated.eq(weights).to(at::kDouble).mean().item<double>();
}

}  // namespace

void OpaqueUpdates::note(const ObservedOp& op, const SiteTracker& sites) {
  const bool is_pytorchs = op.name().starts_with("aten::") || op.is_collective();
  for (const Operand& output : op.outputs()) {
    if (!output.is_written || weights_.empty()) continue;
    if (is_pytorchs) weights_.erase(storage_key(output.tensor));
    for (auto [each, end] = weights_.equal_range(storage_key(output.tensor)); each != end; ++each) {
      each->second.site.op = op.name();
      each->second.site.code = sites.code();
    }
  }

  const at::Tensor parameter = sites.parameter_getting_gradient();
  if (!is_watchable(parameter) || !is_low_precision(parameter.scalar_type()) ||
      op.inputs().empty() || op.inputs().back().tensor.sizes() != parameter.sizes()) {
    return;
  }
  const at::Tensor has_gradient = evenly_sampled(op.inputs().back().tensor).ne(0);
  for (auto [each, end] = weights_.equal_range(storage_key(parameter)); each != end; ++each) {
    if (!each->second.parameter.is_same(parameter)) continue;
    each->second.has_gradient |= has_gradient.to(parameter.device());
    return;
  }
  Site site = sites.site(op);
  site.phase = Phase::update;
  site.op = "the optimiser's kernel";
  site.node.clear();
  site.code = {};
  weights_.emplace(storage_key(parameter),
                   Weights{.parameter = parameter,
                           .before = evenly_sampled(parameter).clone(),
                           .has_gradient = has_gradient.to(parameter.device()),
                           .site = std::move(site)});
}

void OpaqueUpdates::end_step(const SiteTracker& sites, double rate_growth, Tally& tally) {
  const PlainOps plain;
  for (auto& [memory, weights] : std::exchange(weights_, {})) {
    const at::Tensor& parameter = weights.parameter;
    // A sharded parameter has its values only while its module runs.
    if (storage_key(parameter) != memory || parameter.storage().nbytes() == 0) continue;
    const at::Tensor after = evenly_sampled(parameter);
    if (after.sizes() != weights.before.sizes()) continue;
    const auto chosen = [&](const at::Tensor& sample) {
      return sample.masked_select(weights.has_gradient).to(at::kCPU, at::kFloat);
    };
    const std::optional<UpdateLoss> loss = loss_between(chosen(weights.before), chosen(after));
    if (!loss) continue;
    Site& site = weights.site;
    if (site.code.source.file.empty()) site.code = sites.code();
    if (loss->share < thresholds::harmful_update_loss) {
      tally.note_sound(opaque_update_rule, site);
      continue;
    }
    if (rate_growth > 1 && share_that_loses(weights.before, rate_growth * loss->wanted) <
                               thresholds::harmful_update_loss) {
      continue;
    }
    const std::string dtype(dtype_name(parameter.scalar_type()));
    Finding finding{
        .site = site,
        .size = loss->share,
        .text = fmt::format("{} of the updates to {} weights were rounded away: they are about "
                            "{:.2g}, which is under half the distance between neighbouring {} "
                            "values",
                            percent(loss->share), dtype, loss->wanted, dtype),
        .effect = {.on = EffectOn::state,
                   .error = std::sqrt(loss->share),  // Each lost update is wholly wrong.
                   .is_estimate = true,
                   .subject = "the updates",
                   .cure = "with the weights in fp32"}};
    finding.fault = {.site = site,
                     .kind = FaultKind::update_lost,
                     .result = {.name = "result", .dtype = dtype},
                     .reference = loss->wanted,
                     .share = loss->share};
    tally.note_damage(opaque_update_rule, std::move(finding));
  }
}

}  // namespace amp_regress
