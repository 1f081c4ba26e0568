#include "harness/diagnosis/fixes/line_search.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <vector>

namespace amp_regress {
namespace {

// Edits in a row that only move the problem on. A longer chain is better said as a module.
constexpr int most_moves = 3;
// Of the findings that are left, those that get a try before the search gives up.
constexpr std::size_t most_findings_tried = 3;

std::vector<Wish> problems_in(const Trial& trial) {
  if (trial.fault) return {wish_to_mend(*trial.fault)};
  if (trial.trace.error) return {{.problem = "error"}};
  std::vector<Wish> problems;
  problems.reserve(trial.findings.size());
  for (const Finding& finding : trial.findings) problems.push_back(wish_to_mend(finding));
  return problems;
}

class LineSearch {
 public:
  LineSearch(const LineSearchOptions& options, Trials& trials)
      : options_(options), trials_(trials), runs_left_(options.most_runs) {}

  [[nodiscard]] const std::optional<Settings>& best() const { return best_; }

  // Returns whether it cures the loop, and leaves less than any patch so far.
  bool note(const Settings& settings) {
    if (!trials_.cures(settings)) return false;
    const std::size_t left = trials_.whole(settings)->findings.size();
    if (best_ && left >= findings_left_) return false;
    best_ = settings;
    findings_left_ = left;
    return true;
  }

  // This and the next return whether the search is over.
  bool go_on_from(const Settings& base, int moves) {
    const std::vector<Wish> problems = problems_in(*trials_.whole(base));
    const std::size_t count = trials_.cures(base) ? most_findings_tried : 1;
    return std::ranges::any_of(problems | std::views::take(count),
                               [&](const Wish& problem) { return mend(base, problem, moves); });
  }

  // An edit that trades the problem for another is followed up only once the others have had their
  // turn, since one of those may need no second edit.
  bool mend(const Settings& base, Wish wish, int moves) {
    wish.kind = "fp32_lines";
    wish.cause = options_.cause;
    wish.base = base.patch;
    wish.in_library = options_.in_library;
    std::vector<Settings> moved;
    for (const Settings& settings : trials_.patched(wish, base)) {
      if (!seen_.insert(settings.patch).second) continue;
      if (runs_left_-- <= 0) return true;
      const Trial* const trial = trials_.whole(settings);
      if (trial == nullptr) continue;
      const bool is_best = note(settings);
      if (!trials_.cures(settings)) options_.on_failure(settings);
      if (is_best && trial->findings.empty()) return true;
      if (is_best && trials_.has_only_known_findings(*trial)) {
        go_on_from(settings, 0);
        return true;
      }
      if (has_moved_on(*trial, wish, base)) moved.push_back(settings);
    }
    return moves < most_moves &&
           std::ranges::any_of(
               moved, [&](const Settings& settings) { return go_on_from(settings, moves + 1); });
  }

 private:
  bool has_moved_on(const Trial& trial, const Wish& wish, const Settings& base) {
    const std::vector<Wish> left = problems_in(trial);
    if (left.empty()) return false;
    if (wish.problem == "error") {
      return base.patch == 0 || trial.trace.error != trials_.whole(base)->trace.error;
    }
    return std::ranges::none_of(left, [&](const Wish& other) {
      return other.site.code.source == wish.site.code.source && other.problem == wish.problem;
    });
  }

  const LineSearchOptions& options_;
  Trials& trials_;
  int runs_left_;
  std::set<int> seen_;
  std::optional<Settings> best_;
  std::size_t findings_left_ = 0;
};

}  // namespace

Wish wish_to_mend(const Fault& fault) {
  return {.problem = std::string(name_of(fault.kind)), .site = fault.site};
}

Wish wish_to_mend(const Finding& finding) {
  return {.problem = std::string(name_of(finding.kind)),
          .site = finding.site,
          .made_at = finding.made_at ? finding.made_at->code.source : SourceLine{}};
}

std::optional<Settings> patch_that_cures(const Wish& first, const LineSearchOptions& options,
                                         Trials& trials) {
  LineSearch search(options, trials);
  search.mend(trials.loop().settings, first, 0);
  return search.best();
}

std::optional<Settings> completed(const Settings& start, const LineSearchOptions& options,
                                  Trials& trials) {
  const Trial* const trial = trials.whole(start);
  if (trial == nullptr) return std::nullopt;
  LineSearch search(options, trials);
  if (search.note(start) || (trial->trace.error && !trial->fault)) search.go_on_from(start, 1);
  return search.best();
}

}  // namespace amp_regress
