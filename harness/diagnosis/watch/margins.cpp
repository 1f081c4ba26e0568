#include "harness/diagnosis/watch/margins.h"

#include <algorithm>
#include <cmath>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

constexpr std::size_t margins_kept = 10;
constexpr std::size_t periods_kept = 20;
// Only an op this close to overflow is looked up in the allow list, which takes time.
constexpr double narrow_bits = 8;

std::vector<Period> in_pairs(const std::vector<Period>& periods) {
  std::vector<Period> pairs;
  for (std::size_t i = 0; i + 1 < periods.size(); i += 2) {
    const Period& a = periods[i];
    const Period& b = periods[i + 1];
    pairs.push_back({.first_step = a.first_step,
                     .steps = b.first_step + b.steps - a.first_step,
                     .forward_bits = std::min(a.forward_bits, b.forward_bits),
                     .backward_bits = std::min(a.backward_bits, b.backward_bits)});
  }
  return pairs;
}

}  // namespace

Period& Margins::period_of(int step) {
  if (periods_.empty() || step >= periods_.back().first_step + period_length_) {
    if (periods_.size() == periods_kept) {
      periods_ = in_pairs(periods_);
      period_length_ *= 2;
    }
    periods_.push_back({.first_step = step});
  }
  Period& period = periods_.back();
  period.steps = std::max(period.steps, step - period.first_step + 1);
  return period;
}

void Margins::note(const ObservedOp& op, const SiteTracker& sites, const ScalerTracker& scaler,
                   const AllowList& allow) {
  const bool is_backward = sites.phase() == Phase::backward;
  if (sites.phase() == Phase::update) return;
  for (const Operand& output : op.outputs()) {
    if (is_fp8(output.tensor.scalar_type())) continue;  // It is scaled to reach its limit.
    const ValueRange& range = output.range();
    const double limit = largest_value_of(output.tensor.scalar_type());
    // The backward pass of logsumexp subtracts from the masked scores again.
    const bool may_have_mask = !is_backward || op.base_name() == "sub";
    double largest = may_have_mask ? masks_.largest_beside_masks(op, output) : range.largest();
    if (is_backward && scaler.is_dynamic()) largest /= scaler.scale();
    if (range.nans + range.positive_infinities > 0 || !(largest > 0)) continue;

    const double bits = std::log2(limit) - std::log2(largest);
    if (bits < narrow_bits && !allow.empty() && allow.allows(sites.site(op), "overflow")) continue;
    Period& period = period_of(sites.step());
    double& least = is_backward ? period.backward_bits : period.forward_bits;
    least = std::min(least, bits);
    const auto [entry, is_new] = by_module_.try_emplace({sites.module(), sites.phase()});
    if (is_new || bits < entry->second.bits) {
      entry->second = {.site = sites.site(op),
                       .dtype = std::string(dtype_name(output.tensor.scalar_type())),
                       .largest = largest,
                       .bits = bits};
    }
  }
}

std::vector<ModuleMargin> Margins::by_module() const {
  std::vector<ModuleMargin> margins;
  for (const auto& [key, margin] : by_module_) {
    if (key.first == 0) continue;  // Code outside any module has no depth.
    margins.push_back({.module = margin.site.path(),
                       .is_backward = key.second == Phase::backward,
                       .is_fp16 = margin.dtype == "fp16",
                       .bits = margin.bits});
  }
  return margins;
}

std::vector<Margin> Margins::closest() const {
  std::vector<Margin> margins;
  margins.reserve(by_module_.size());
  for (const auto& [key, margin] : by_module_) margins.push_back(margin);
  std::ranges::stable_sort(margins, {}, &Margin::bits);
  margins.resize(std::min(margins.size(), margins_kept));
  return margins;
}

}  // namespace amp_regress
