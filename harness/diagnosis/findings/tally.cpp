#include "harness/diagnosis/findings/tally.h"

#include <algorithm>
#include <array>
#include <utility>

namespace amp_regress {

Tally::Count& Tally::count_at(const Rule& rule, const Site& site) {
  return counts_[{site.code.source, site.path(), site.op, &rule}];
}

void Tally::note_sound(const Rule& rule, const Site& site) { ++count_at(rule, site).calls; }

void Tally::note_damage(const Rule& rule, Finding finding) {
  Count& count = count_at(rule, finding.site);
  ++count.calls;
  ++count.damaged_calls;
  finding.kind = rule.kind;
  finding.cause = rule.cause;
  finding.size = std::min(finding.size, 1.0);
  if (!count.worst_call || finding.size > count.worst_call->size) {
    count.worst_call = std::move(finding);
  }
}

void Tally::end_step() {
  for (auto& [key, count] : counts_) {
    if (count.calls == 0) continue;
    const bool needs_most = std::get<const Rule*>(key)->needs_most_calls;
    const bool is_damaged =
        needs_most ? 2 * count.damaged_calls >= count.calls : count.damaged_calls > 0;
    count.came_after_a_sound_step |= is_damaged && count.damaged_steps < count.steps;
    if (count.steps++ == 0) count.first_was_damaged = is_damaged;
    count.latest_in_a_row = is_damaged ? count.latest_in_a_row + 1 : 0;
    if (is_damaged && count.damaged_steps++ == 0) count.finding = std::move(count.worst_call);
    count.worst_call.reset();
    count.calls = count.damaged_calls = 0;
  }
}

std::vector<Finding> Tally::findings() const {
  std::vector<Finding> findings;
  for (const auto& [key, count] : counts_) {
    const bool is_usual = 2 * count.damaged_steps >= count.steps;
    const bool lasts = is_usual || count.latest_in_a_row >= 2;
    const bool has_ended = count.latest_in_a_row == 0 && !count.came_after_a_sound_step;
    const bool persists =
        std::array{lasts,
                   lasts && !has_ended,
                   lasts && !has_ended && count.damaged_steps > 1,
                   is_usual && count.first_was_damaged,
                   count.damaged_steps == count.steps,
                   true}
            .at(static_cast<std::size_t>(std::get<const Rule*>(key)->persistence));
    if (count.finding && persists) findings.push_back(*count.finding);
  }
  std::ranges::stable_sort(findings, {}, [](const Finding& finding) {
    return std::tuple(finding.kind, -finding.size, finding.site.step, finding.text);
  });
  return findings;
}

std::vector<Finding> merged_by_line(const std::vector<Finding>& findings) {
  std::vector<Finding> merged;
  std::map<std::string, std::size_t> places;
  for (const Finding& finding : findings) {
    const auto [place, is_new] = places.try_emplace(identity_of(finding), merged.size());
    if (is_new) merged.push_back(finding);
    std::vector<std::string>& modules = merged[place->second].modules;
    if (std::ranges::count(modules, finding.site.path()) == 0)
      modules.push_back(finding.site.path());
  }
  return merged;
}

}  // namespace amp_regress
