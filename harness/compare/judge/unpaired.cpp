#include "harness/compare/judge/unpaired.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

namespace amp_regress {

void Unpaired::note(const PairedStep& step) {
  is_thinned_ = is_thinned_ || step.is_thinned();
  if (step.is_thinned()) return;
  for (const auto& [kind, what] : {std::pair(ProbeKind::weight, "weights"),
                                   {ProbeKind::output, "outputs"},
                                   {ProbeKind::gradient, "gradients"}}) {
    for (const bool in_a : {true, false}) {
      for (const Probe* probe : in_a ? step.only_in_a(kind) : step.only_in_b(kind)) {
        const std::string name = step.names.shown(probe->site.name);
        const bool is_evaluation = probe->is_evaluation && step.a.trains;
        names_[fmt::format("{}'s {}{}", in_a ? 'A' : 'B', what,
                           is_evaluation ? " in evaluation" : "")]
            .insert(name.empty() ? "the model" : name);
      }
    }
  }
}

std::vector<std::string> Unpaired::lines() const {
  constexpr std::size_t most_named = 3;
  std::vector<std::string> lines;
  lines.reserve(names_.size() + 1);
  for (const auto& [what, names] : names_) {
    lines.push_back(fmt::format(
        "{} that have no partner of the same size: {}{}", what,
        fmt::join(names | std::views::take(most_named), ", "),
        names.size() > most_named ? fmt::format(" and {} more", names.size() - most_named) : ""));
  }
  if (is_thinned_) {
    lines.emplace_back("after the first step, the modules that are not in the golden's sample");
  }
  return lines;
}

std::optional<RunDifference> nothing_in_common(const PairedStep& step, bool needs_all_outputs) {
  using enum ProbeKind;
  const auto is_outermost = [](const Probe* probe) { return probe->is_outermost; };
  const bool has_output = std::ranges::any_of(step.pairs(output), is_outermost, &ProbePair::a);
  const bool a_has_more = std::ranges::any_of(step.only_in_a(output), is_outermost);
  const bool b_has_more = std::ranges::any_of(step.only_in_b(output), is_outermost);
  std::string text;
  if (step.a.trains && step.pairs(gradient).empty() && step.pairs(applied_gradient).empty() &&
      !has_output) {
    text = "The runs have no parameter and no output in common.";
  } else if (!step.a.trains && !step.is_thinned() &&
             (!has_output ||
              (needs_all_outputs ? a_has_more || b_has_more : a_has_more && b_has_more))) {
    text = "The outputs differ in their shapes or their number.";
  }
  if (text.empty()) return std::nullopt;
  return RunDifference{.step = step.number, .phase = "forward", .kind = "unpaired", .text = text};
}

}  // namespace amp_regress
