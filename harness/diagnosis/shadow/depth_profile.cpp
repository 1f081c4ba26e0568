#include "harness/diagnosis/shadow/depth_profile.h"

#include <cmath>
#include <iterator>
#include <utility>

namespace amp_regress {

void DepthProfile::note(std::size_t module, std::shared_ptr<const Blame> result) {
  const auto [found, is_first] = by_module_.try_emplace(module);
  Entry& entry = found->second;
  // One that first computes in a later step, as an expert may, follows its predecessor there.
  if (is_first) entry.place = order_.insert(next_, module);
  if (entry.is_new) order_.splice(next_, order_, entry.place);
  next_ = std::next(entry.place);
  entry.latest = std::move(result);
}

void DepthProfile::end_step() {
  next_ = order_.begin();
  for (auto& [module, entry] : by_module_) {
    entry.is_new = false;
    const std::shared_ptr<const Blame> latest = std::exchange(entry.latest, nullptr);
    if (!latest || !std::isfinite(latest->error + latest->size)) continue;
    entry.error += latest->error;
    entry.size += latest->size;
  }
}

std::vector<ModuleOutput> DepthProfile::outputs(const SiteTracker& sites) const {
  std::vector<ModuleOutput> outputs;
  for (const std::size_t module : order_) {
    const Entry& entry = by_module_.at(module);
    if (entry.size == 0) continue;
    outputs.push_back({sites.site_of(sites.modules()[module].path, Phase::forward).path(),
                       std::sqrt(entry.error / entry.size)});
  }
  return outputs;
}

}  // namespace amp_regress
