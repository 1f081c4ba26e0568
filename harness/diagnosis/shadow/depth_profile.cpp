#include "harness/diagnosis/shadow/depth_profile.h"

#include <cmath>
#include <utility>

namespace amp_regress {

void DepthProfile::note(std::size_t module, std::shared_ptr<const Blame> result) {
  Entry& entry = by_module_[module];
  entry.latest = std::move(result);
  if (entry.size == 0) entry.turn = turns_++;
}

void DepthProfile::end_step() {
  for (auto& [module, entry] : by_module_) {
    const std::shared_ptr<const Blame> latest = std::exchange(entry.latest, nullptr);
    if (!latest || !std::isfinite(latest->error + latest->size)) continue;
    entry.error += latest->error;
    entry.size += latest->size;
  }
}

std::vector<ModuleOutput> DepthProfile::outputs(const SiteTracker& sites) const {
  std::map<std::size_t, ModuleOutput> by_turn;
  for (const auto& [module, entry] : by_module_) {
    if (entry.size == 0) continue;
    by_turn[entry.turn] = {sites.site_of(sites.modules()[module].path, Phase::forward).path(),
                           std::sqrt(entry.error / entry.size)};
  }
  std::vector<ModuleOutput> outputs;
  outputs.reserve(by_turn.size());
  for (auto& [turn, output] : by_turn) outputs.push_back(std::move(output));
  return outputs;
}

}  // namespace amp_regress
