#include "harness/diagnosis/findings/warm_up.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>

namespace amp_regress {

void WarmUp::note(const std::vector<LearningRate>& rates) {
  rates_.insert(rates_.end(), rates.begin(), rates.end());
}

void WarmUp::end_step() {
  if (!rates_.empty()) before_ = std::exchange(rates_, {});
}

double WarmUp::growth() const {
  std::optional<double> least;
  for (std::size_t i = 0; i < rates_.size(); ++i) {
    const auto [now, full] = rates_[i];
    if (now <= 0) continue;
    const bool rises = before_.empty() || (i < before_.size() && now > before_[i].now);
    // Beside a full rate of 1, the schedule holds the real one, as the Noam schedule does.
    const double factor = rises && full > now && full < 1 ? full / now : 1;
    least = std::min(factor, least.value_or(factor));
  }
  return least.value_or(1);
}

bool WarmUp::rests() const {
  return !rates_.empty() &&
         std::ranges::all_of(rates_, [](const LearningRate& rate) { return rate.now == 0; });
}

}  // namespace amp_regress
