#include "harness/diagnosis/findings/early_clipping.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "harness/diagnosis/observed/tensor_facts.h"

namespace amp_regress {
namespace {

constexpr Rule clipping_rule{FindingKind::lost_gradients, Cause::changed_while_scaled};

// A foreach op's first list comes first among its inputs. In `0.5 * grad` the number does.
const Operand* source_of(const ObservedOp& op, std::size_t place) {
  const auto is_as_large = [&](const Operand& input) {
    return input.tensor.numel() == op.outputs()[place].tensor.numel();
  };
  if (place < op.inputs().size() && is_as_large(op.inputs()[place])) return &op.inputs()[place];
  const auto found = std::ranges::find_if(op.inputs(), is_as_large);
  return found == op.inputs().end() ? nullptr : &*found;
}

}  // namespace

void EarlyClipping::note(const ObservedOp& op, const SiteTracker& sites,
                         const ScalerTracker& scaler, Tally& tally) {
  if (sites.phase() == Phase::backward) {
    if (!changes_.empty()) changes_.clear();
    has_taken_norm_ = false;
  } else if (ScalerTracker::checks_gradients(op)) {
    if (!scaler.found_overflow()) judge(op, sites, scaler.scale(), tally);
  } else if (sites.phase() == Phase::update && scaler.is_dynamic() && !scaler.has_updated() &&
             !op.inputs().empty() && !op.outputs().empty()) {
    has_taken_norm_ |= op.outputs()[0].tensor.numel() < op.inputs()[0].tensor.numel();
    note_change(op, sites);
  }
}

void EarlyClipping::note_change(const ObservedOp& op, const SiteTracker& sites) {
  const auto is_named = [&](std::string_view word) { return has_word(op.base_name(), word); };
  const bool is_clamp = std::ranges::any_of(std::array{"clamp", "minimum", "maximum"}, is_named);
  if (!is_clamp && std::ranges::none_of(std::array{"mul", "div", "copy"}, is_named)) return;
  std::optional<Site> site;
  for (std::size_t place = 0; place < op.outputs().size(); ++place) {
    const Operand* const source = source_of(op, place);
    if (source == nullptr) continue;
    const Operand& output = op.outputs()[place];
    const double factor = output.range().largest() / source->range().largest();
    const auto earlier = changes_.find(storage_key(source->tensor));
    if (factor > 0 && factor < (earlier == changes_.end() ? 0.5 : earlier->second.factor)) {
      if (!site) site = sites.site_without_owner(op);
      changes_[storage_key(output.tensor)] = {*site, factor, is_clamp, has_taken_norm_};
    } else if (earlier != changes_.end()) {
      changes_.insert_or_assign(storage_key(output.tensor), Change(earlier->second));
    } else {
      changes_.erase(storage_key(output.tensor));
    }
  }
}

// Clipping takes the loss scale out of the gradients, and the scaler then divides by it anyway. A
// bound that has been multiplied by the scale leaves most of the scale in. A division by the number
// of tokens needs no norm, and one by the scale itself is another finding.
void EarlyClipping::judge(const ObservedOp& unscaling, const SiteTracker& sites, double scale,
                          Tally& tally) {
  for (const Operand& gradient : unscaling.inputs()) {
    const auto found = changes_.find(storage_key(gradient.tensor));
    if (gradient.name != "self" || found == changes_.end()) continue;
    const auto& [site, factor, is_clamp, follows_norm] = found->second;
    if (!first_change_) {
      first_change_ = {.site = site,
                       .kind = FaultKind::out_of_order,
                       .result = facts_of("result", gradient.tensor, gradient.range()),
                       .limit = largest_value_of(gradient.tensor.scalar_type()),
                       .loss_scale = scale};
      const Site owned = sites.site(unscaling, &gradient);
      first_change_->site.model = owned.model;
      first_change_->site.module = owned.module;
    }
    const bool lost_the_scale = is_clamp ? gradient.range().largest() < std::sqrt(scale)
                                         : follows_norm && factor * std::sqrt(scale) < 1 &&
                                               std::abs(factor * scale - 1) > 1e-6;
    if (!lost_the_scale || scale < least_telling_scale) {
      tally.note_sound(clipping_rule, site);
      continue;
    }
    const double shortfall = std::min(1 / factor, scale);
    const std::string text = fmt::format(
        "the gradients are clipped while they are still scaled by {:g}, so they end up "
        "{:.0f} times too small",
        scale, shortfall);
    const Effect effect{.error = 1 - 1 / shortfall,
                        .is_estimate = true,
                        .subject = "the gradients",
                        .cure = "with the unscaling ahead of this line"};
    tally.note_damage(clipping_rule,
                      {.site = site, .size = 1 - factor, .text = text, .effect = effect});
  }
}

}  // namespace amp_regress
