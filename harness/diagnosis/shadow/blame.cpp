#include "harness/diagnosis/shadow/blame.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace amp_regress {

void CodePlaces::note_module_call(const std::string& path) {
  module_calls_.emplace(source_reader().current().source,
                        sites_.site_of(path, Phase::forward).path());
}

bool CodePlaces::is_layer_call(const Site& site) const {
  return module_calls_.contains({site.code.source, site.path()});
}

Site CodePlaces::site_now(int place) const {
  Site site = places_[place].site;
  site.step = sites_.step();
  return site;
}

int CodePlaces::place_of(const ObservedOp& op, Role role, bool reads_stored_rounding) {
  const SourceLine line = sites_.code().source;
  const auto [entry, is_new] =
      place_numbers_.try_emplace({line.line, line.file.data(), sites_.module(), &op.schema(),
                                  sites_.phase(), reads_stored_rounding},
                                 places_.size());
  if (is_new) {
    const Site site = sites_.site_without_owner(op);
    places_.push_back({.site = site,
                       .origin = origin_of(site),
                       .role = role,
                       .reads_stored_rounding = reads_stored_rounding});
  }
  origins_[places_[entry->second].origin].latest_step = sites_.step();
  return entry->second;
}

int CodePlaces::origin_of(const Site& site) {
  const SourceLine& line = site.code.source;
  const bool has_line = !line.file.empty();
  const std::string module = has_line && !is_layer_call(site) ? "" : site.path();
  const auto [entry, is_new] =
      origin_numbers_.try_emplace({line, module, has_line ? "" : site.op}, origins_.size());
  if (is_new) origins_.emplace_back();
  return entry->second;
}

void Blame::add_share(const Share& share) {
  constexpr std::size_t most_shares = 6;
  if (!(share.part > 0)) return;
  auto* const known = std::ranges::find(shares, share.origin, &Share::origin);
  if (known != shares.end()) {
    const double sum = known->part + share.part;
    if (share.part > known->part) *known = share;
    known->part = sum;
  } else if (shares.size() < most_shares) {
    shares.push_back(share);
  } else if (share.part > shares.back().part) {
    shares.back() = share;
  }
  std::ranges::sort(shares, std::greater{}, &Share::part);
}

void Blame::add_shares(const Blame& other, double weight) {
  if (!(other.error > 0)) return;
  for (Share share : other.shares) {
    share.part *= weight / other.error;
    add_share(share);
  }
}

void Blame::note_gain(int place, double gain) {
  for (Share& share : shares) {
    share.showed_at = place;
    if (gain <= share.gain || share.has_passed_layer) continue;
    share.magnifier = place;
    share.gain = gain;
  }
}

double Blame::relative_error() const {
  return error > 0 ? std::sqrt(error / std::max(size, error)) : 0;
}

}  // namespace amp_regress
