#include "harness/compare/judge/name_map.h"

#include <algorithm>
#include <set>

#include "harness/compare/judge/allowances.h"

namespace amp_regress {
namespace {

std::string_view without_model(std::string_view name) {
  const std::size_t dot = name.find('.');
  return dot == std::string_view::npos ? "" : name.substr(dot + 1);
}

std::vector<const Probe*> weights_of(const TracedStep& step) {
  std::vector<const Probe*> weights;
  for (const Probe& probe : step.probes) {
    if (probe.kind == ProbeKind::weight) weights.push_back(&probe);
  }
  return weights;
}

bool are_of_several_models(const std::vector<const Probe*>& weights) {
  std::set<std::string_view> models;
  for (const Probe* probe : weights) {
    models.insert(probe->site.name.substr(0, probe->site.name.find('.')));
  }
  return models.size() > 1;
}

}  // namespace

std::string_view parent_of(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool are_a_rounding_apart(const Sketch& a, const Sketch& b) {
  const auto distance = distance_between(a, b, /*in_order=*/false);
  const double allowed = 2 * std::max(a.rounding(), b.rounding()) + allowances::least_for_twins;
  return distance && (a.bits == b.bits || distance->relative() <= allowed);
}

NameMap::NameMap(const TracedStep& first_of_a, const TracedStep& first_of_b) {
  std::vector<const Probe*> left_a = weights_of(first_of_a);
  std::vector<const Probe*> left_b = weights_of(first_of_b);
  has_several_models_ = are_of_several_models(left_a) || are_of_several_models(left_b);
  const auto pair_where = [&](auto belong_together) {
    std::erase_if(left_b, [&](const Probe* b) {
      const auto a = std::ranges::find_if(left_a, [&](auto* x) { return belong_together(*x, *b); });
      if (a == left_a.end()) return false;
      add((*a)->site.name, b->site.name);
      left_a.erase(a);
      return true;
    });
  };
  const auto by_name = [](const Probe& a, const Probe& b) { return a.site.name == b.site.name; };
  const auto by_value = [](const Probe& a, const Probe& b) {
    return are_a_rounding_apart(a.sketch, b.sketch);
  };
  const auto by_path = [](const Probe& a, const Probe& b) {
    return without_model(a.site.name) == without_model(b.site.name);
  };
  pair_where([&](const Probe& a, const Probe& b) { return by_name(a, b) && by_value(a, b); });
  pair_where([&](const Probe& a, const Probe& b) { return by_path(a, b) && by_value(a, b); });
  // Many norms and biases begin alike, and those go by the modules around them.
  const std::vector<const Probe*> all_left = left_a;
  pair_where([&](const Probe& a, const Probe& b) {
    const auto is_alike = [&](const Probe* other) { return by_value(*other, b); };
    return by_value(a, b) && b.sketch.squares > 0 && std::ranges::count_if(all_left, is_alike) == 1;
  });
  pair_where([&](const Probe& a, const Probe& b) {
    const auto module = prefixes_.find(parent_of(b.site.name));
    return module == prefixes_.end() ? by_value(a, b)
                                     : module->second == parent_of(a.site.name) &&
                                           a.site.name.substr(module->second.size()) ==
                                               b.site.name.substr(module->first.size());
  });
  pair_where(by_name);
  pair_where(by_path);
}

void NameMap::add(std::string_view in_a, std::string_view in_b) {
  prefixes_.insert_or_assign(in_b, in_a);
  for (bool goes_on = true; goes_on && !parent_of(in_a).empty() && !parent_of(in_b).empty();) {
    in_a = parent_of(in_a);
    in_b = parent_of(in_b);
    prefixes_.emplace(in_b, in_a);
    goes_on = in_a.substr(parent_of(in_a).size()) == in_b.substr(parent_of(in_b).size()) ||
              std::ranges::count(in_a, '.') == std::ranges::count(in_b, '.');
  }
}

std::string_view NameMap::as_in_a(std::string_view name_in_b) const {
  const auto [entry, is_new] = known_.try_emplace(name_in_b.data(), name_in_b);
  for (auto prefix = name_in_b; is_new && !prefix.empty(); prefix = parent_of(prefix)) {
    if (const auto found = prefixes_.find(prefix); found != prefixes_.end()) {
      const std::string_view rest = name_in_b.substr(prefix.size());
      entry->second = lasting_text(std::string(found->second) + std::string(rest));
      break;
    }
  }
  return entry->second;
}

std::string NameMap::shown(std::string_view name) const {
  return std::string(has_several_models_ ? name : without_model(name));
}

}  // namespace amp_regress
