#include "harness/compare/judge/by_module.h"

#include <algorithm>
#include <cstddef>
#include <map>

namespace amp_regress {

std::vector<ModuleDistance> distances_by_module(const PairedStep& step) {
  std::vector<ModuleDistance> rows;
  std::map<std::string_view, std::size_t> places;
  bool has_difference = false;
  // A module may be called several times, and have several parameters. The largest counts.
  const auto note = [&](std::string_view module, auto member, const ProbePair& pair) {
    const auto [place, is_new] = places.try_emplace(module, rows.size());
    if (is_new) rows.push_back({.module = step.names.shown(module)});
    std::optional<double>& largest = rows[place->second].*member;
    largest = std::max(pair.distance.relative(), largest.value_or(0));
    has_difference = has_difference || pair.distance.apart > 0;
  };
  for (const ProbePair& pair : step.pairs(ProbeKind::output)) {
    note(pair.name(), &ModuleDistance::output, pair);
  }
  for (const ProbePair& pair : step.pairs(ProbeKind::gradient)) {
    note(parent_of(pair.name()), &ModuleDistance::gradient, pair);
  }
  if (!has_difference) rows.clear();
  return rows;
}

}  // namespace amp_regress
