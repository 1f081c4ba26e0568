#include "harness/diagnosis/findings/resting_weights.h"

#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnosis/observed/tensor_facts.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

constexpr int awaited_steps = 5;

}  // namespace

void RestingWeights::note(const ObservedOp& op, const SiteTracker& sites, Readings& readings) {
  if (steps_ >= awaited_steps || op.inputs().empty()) return;
  const at::Tensor parameter = sites.parameter_getting_gradient();
  const at::Tensor& gradient = op.inputs().back().tensor;
  if (!is_watchable(parameter) || !is_low_precision(parameter.scalar_type()) ||
      !is_watchable(gradient) || gradient.sizes() != parameter.sizes()) {
    return;
  }
  has_gradients_ = true;
  const auto [place, is_new] = places_.try_emplace(parameter.unsafeGetTensorImpl(), places_.size());
  if (is_new) weights_.push_back({.module = sites.site(op).path()});
  if (weights_[place->second].rest) {
    gradients_.emplace_back(place->second, readings.all_of(gradient.any()));
  }
}

void RestingWeights::end_step(bool rate_was_zero) {
  for (const auto& [place, has_values] : std::exchange(gradients_, {})) {
    if (!rate_was_zero && has_values[0] != 0) weights_[place].rest = false;
  }
  if (std::exchange(has_gradients_, false)) ++steps_;
}

const RestingWeights::Weights* RestingWeights::first_resting() const {
  const auto first = std::ranges::find(weights_, true, &Weights::rest);
  return steps_ == 0 || steps_ >= awaited_steps || first == weights_.end() ? nullptr : &*first;
}

std::optional<std::string> RestingWeights::gap() const {
  const Weights* const first = first_resting();
  if (first == nullptr) return std::nullopt;
  return fmt::format(
      "whether updates are rounded away, since some 16-bit weights{} have had none yet. Run {} "
      "steps or more",
      first->module.empty() ? "" : fmt::format(", such as those of {},", first->module),
      awaited_steps);
}

}  // namespace amp_regress
