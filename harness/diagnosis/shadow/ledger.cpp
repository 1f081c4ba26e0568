#include "harness/diagnosis/shadow/ledger.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "harness/diagnosis/shadow/wording.h"
#include "harness/trace/shadow_thresholds.h"

namespace amp_regress {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();

struct SubjectRule {
  EffectOn on;
  double harmful_error = never;
  double harmful_if_magnified = never;
};

SubjectRule rule_of(Subject subject) {
  constexpr double magnified = thresholds::harmful_magnified_error;
  constexpr std::array<SubjectRule, 10> rules{{
      {EffectOn::gradients, thresholds::harmful_gradient_error, magnified},
      {EffectOn::gradients, thresholds::harmful_gradient_error, magnified},
      {EffectOn::choices, thresholds::harmful_choice_error},
      {EffectOn::outputs, thresholds::harmful_output_error, magnified},
      {EffectOn::outputs, thresholds::harmful_variation_error},
      {EffectOn::state, std::numeric_limits<double>::min()},  // In fp32, it would not move at all.
      {EffectOn::choices, never, thresholds::harmful_comparison_error},
      {EffectOn::choices, thresholds::harmful_bucket_error},
      {EffectOn::gradients},
      {EffectOn::choices},
  }};
  return rules.at(static_cast<std::size_t>(subject));
}

double relative_error_in(Subject subject, double error, double size) {
  if (size == 0) return 0;
  return rule_of(subject).on == EffectOn::choices ? error / size : std::sqrt(error / size);
}

bool is_broken_ranking(const Blame& choices) {
  return choices.error >=
         std::max(thresholds::fewest_wrong_choices, thresholds::broken_choice_error * choices.size);
}

bool is_harmful(Subject subject, const Deviation& deviation, double largest_size) {
  const Blame& blame = deviation.blame;
  if (blame.shares.empty()) return false;
  const double size = subject == Subject::gradients ? largest_size : blame.size;
  const SubjectRule rule = rule_of(subject);
  const double limit = blame.shares[0].gain >= thresholds::harmful_gain
                           ? std::min(rule.harmful_error, rule.harmful_if_magnified)
                           : rule.harmful_error;
  if (relative_error_in(subject, blame.error, size) < limit) return false;
  if (subject == Subject::comparisons || subject == Subject::buckets) {
    return blame.error >= thresholds::fewest_wrong_choices;
  }
  return subject != Subject::choices || is_broken_ranking(blame) ||
         ((deviation.is_trained_on || deviation.is_in_module) &&
          blame.size >= thresholds::fewest_choices &&
          deviation.scores.relative_error() >= thresholds::harmful_score_noise);
}

// Lost updates are measured where they happen, and fp8 and the loop's order have their own checks.
bool can_be_tested(const Finding& finding) {
  return finding.kind >= FindingKind::merged_values && !lies_in_fp8(finding.cause) &&
         finding.site.phase != Phase::update;
}

bool includes(const Suspect& suspect, int origin) {
  return std::ranges::binary_search(suspect, origin);
}

}  // namespace

bool Ledger::is_exact_in(std::size_t version, int origin) const {
  return version <= suspects_.size() && includes(suspects_[version - 1].second, origin);
}

void Ledger::choose_suspects(const std::vector<Finding>& patterns) {
  std::map<std::string, std::set<int>> origins;
  std::vector<std::string> identities;
  for (const Finding& finding : patterns) {
    if (!can_be_tested(finding)) continue;
    const auto [entry, is_new] = origins.try_emplace(identity_of(finding));
    entry->second.insert(places_->origin_of(finding.site));
    if (is_new) identities.push_back(entry->first);
  }
  std::ranges::stable_sort(identities, {}, [&](const auto& one) { return tests_[one].steps; });
  has_untested_ = !identities.empty() && tests_[identities[0]].steps == 0;

  suspects_.clear();
  const History* blamed = nullptr;
  for (const auto& [key, history] : histories_) {
    if (!history.culprit || history.latest_in_a_row == 0) continue;
    if (blamed == nullptr || (blamed->was_tested && !history.was_tested)) blamed = &history;
  }
  if (blamed != nullptr) {
    suspects_.emplace_back("", blamed->culprit->origins);
    has_untested_ = has_untested_ || !blamed->was_tested;
  }
  for (const std::string& identity : identities) {
    if (suspects_.size() + 1 == version_count) break;
    suspects_.emplace_back(identity, Suspect(origins[identity].begin(), origins[identity].end()));
  }
}

void Ledger::judge(Subject subject, const Deviation& deviation, History& history) const {
  const Blame& blame = deviation.blame;
  ++history.steps;
  const int in_a_row = std::exchange(history.latest_in_a_row, 0);
  if (!is_harmful(subject, deviation, history.largest_size)) return;
  // Rounding to fp8 is coarse on purpose.
  if (is_fp8((*places_)[blame.shares[0].place].format)) return;

  const double error = relative_error_in(subject, blame.error, blame.size);
  Culprit culprit{.effect = {.on = rule_of(subject).on, .error = error}};
  const auto tested = std::ranges::find_if(
      suspects_, [&](const auto& one) { return includes(one.second, blame.shares[0].origin); });
  double explained = 0;
  for (const Share& share : blame.shares) {
    const bool is_named =
        tested != suspects_.end()
            ? includes(tested->second, share.origin)
            : std::ssize(culprit.shares) < thresholds::most_culprits &&
                  share.part >= (1 - thresholds::culprits_share) / 4 * blame.error;
    if (!is_named) continue;
    culprit.shares.push_back(share);
    culprit.origins.push_back(share.origin);
    explained += share.part / blame.error;
  }
  std::ranges::sort(culprit.origins);
  if (tested != suspects_.end()) {
    culprit.origins = tested->second;
    culprit.effect.is_estimate = false;
    culprit.effect.without =
        relative_error_in(subject, deviation.left.at(tested - suspects_.begin() + 1), blame.size);
    history.was_tested = true;
    if (!(culprit.effect.without <= thresholds::left_by_a_cure * error)) return;
  } else {
    if (explained < thresholds::culprits_share) return;
    culprit.effect.is_estimate = true;
    culprit.effect.without = error * std::sqrt(std::max(0.0, 1 - explained));
  }
  ++history.damaged_steps;
  history.latest_in_a_row = in_a_row + 1;
  if (!history.culprit || history.culprit->effect.is_estimate) history.culprit = std::move(culprit);
}

void Ledger::note_rounding(const Blame& gradients) {
  const double error = relative_error_in(Subject::gradients, gradients.error, gradients.size);
  if (worst_rounding_ || gradients.shares.empty()) return;
  const Share& share = gradients.shares[0];
  const bool stands_out =
      share.magnifier >= 0 || share.part >= thresholds::telling_share * gradients.error;
  const double limit = share.gain >= thresholds::harmful_gain ? thresholds::harmful_magnified_error
                                                              : thresholds::telling_gradient_error;
  if (!stands_out || error < limit) return;
  worst_rounding_ = {
      .site = places_->site_now(share.place),
      .kind = FaultKind::rounding,
      .result = {.name = "result", .dtype = std::string(name_of((*places_)[share.place].format))},
      .share = error};
  if (share.magnifier >= 0) worst_rounding_->showed_at = places_->site_now(share.magnifier);
}

void Ledger::note_help(Subject subject, const Deviation& deviation) {
  const double error = relative_error_in(subject, deviation.blame.error, deviation.blame.size);
  const bool is_count = rule_of(subject).on == EffectOn::choices;
  if (error == 0 || (is_count && error < thresholds::notable_decision_error)) return;
  for (std::size_t i = 0; i < suspects_.size(); ++i) {
    const double without =
        relative_error_in(subject, deviation.left.at(i + 1), deviation.blame.size);
    if (!(without < thresholds::left_by_no_help * error)) continue;
    // A part, such as one module, is only quoted if the whole shows nothing.
    const auto merit = [](Subject of, const Effect& effect) {
      return std::pair(of < Subject::module_gradients && of != Subject::variation,
                       effect.error - effect.without);
    };
    Test& test = tests_[suspects_[i].first];
    const Effect effect{.on = rule_of(subject).on, .error = error, .without = without};
    if (test.help && merit(test.helped, *test.help) >= merit(subject, effect)) continue;
    test.help = effect;
    test.helped = subject;
  }
}

void Ledger::end_step(bool trains, bool complete) {
  trains_ = trains;
  std::map<Key, Deviation> step = std::exchange(step_, {});
  // The scaler skips such a step, or else it has a fault.
  const auto is_broken = [](const auto& entry) { return !std::isfinite(entry.second.blame.error); };
  if (std::ranges::any_of(step, is_broken)) return;
  bool has_result = false;
  for (const auto& [key, deviation] : step) {
    const Subject subject = key.first;
    const bool is_output = rule_of(subject).on == EffectOn::outputs;
    const bool is_idle = rule_of(subject).on == EffectOn::choices &&
                         subject != Subject::decisions && trains && !deviation.is_trained_on;
    if (is_idle || deviation.blame.size == 0 || (is_output && trains)) continue;
    has_result = has_result || is_output || subject == Subject::gradients;
    History& history = histories_[key];
    history.error += deviation.blame.error;
    history.size += deviation.blame.size;
    history.largest_size = std::max(history.largest_size, deviation.blame.size);
    history.needs_inference = !trains && subject != Subject::drift;
    judge(subject, deviation, history);
    note_help(subject, deviation);
    if (subject == Subject::gradients) note_rounding(deviation.blame);
  }
  for (const auto& [identity, origins] : suspects_) {
    ++tests_[identity].steps;
    tests_[identity].complete_steps += has_result && complete ? 1 : 0;
  }
}

std::vector<const std::pair<const Ledger::Key, Ledger::History>*> Ledger::damaged() const {
  std::vector<const std::pair<const Key, History>*> all;
  for (const auto& entry : histories_) {
    const History& history = entry.second;
    if (!history.culprit || (history.needs_inference && trains_)) continue;
    const bool was_refuted = history.was_tested && history.culprit->effect.is_estimate;
    const bool persists =
        2 * history.damaged_steps >= history.steps || history.latest_in_a_row >= 2;
    // An estimate only stands if no later step could have tested it.
    const bool has_faded = history.culprit->effect.is_estimate && history.latest_in_a_row == 0;
    if (persists && !was_refuted && !has_faded) all.push_back(&entry);
  }
  return all;
}

std::vector<Finding> Ledger::with_measurements(std::vector<Finding> patterns) const {
  std::vector<Finding> findings;
  std::set<int> named;
  for (Finding& finding : patterns) {
    const auto test = tests_.find(identity_of(finding));
    if (test != tests_.end() && test->second.help) {
      finding.effect = test->second.help;
      finding.effect->subject = subject_in_words(test->second.helped);
      finding.effect->exact = origin_in_words(finding.site, *places_);
    } else if (test != tests_.end() && test->second.complete_steps > 0 && finding.can_be_refuted) {
      continue;
    }
    named.insert(places_->origin_of(finding.site));
    findings.push_back(std::move(finding));
  }
  for (const auto* const entry : damaged()) {
    const Culprit& culprit = *entry->second.culprit;
    const auto is_named = [&](int origin) { return named.contains(origin); };
    Finding own = finding_for(entry->first.first, culprit.shares, culprit.effect, *places_);
    for (Finding& other : findings) {
      const bool is_same = places_->origin_of(other.site) == culprit.shares[0].origin;
      if (is_same && !other.effect) other.effect = own.effect;
    }
    if (std::ranges::any_of(culprit.origins, is_named)) continue;
    named.insert(culprit.origins.begin(), culprit.origins.end());
    findings.push_back(std::move(own));
  }
  // A line that makes only a small part of an error comes after those that make most of one.
  std::ranges::stable_partition(findings, [](const Finding& finding) {
    const std::optional<Effect>& effect = finding.effect;
    return !effect || effect->without <= thresholds::left_by_a_cure * effect->error;
  });
  return findings;
}

std::optional<double> Ledger::error_of(Subject subject, std::optional<int> number) const {
  double error = 0;
  double size = 0;
  for (auto entry = histories_.lower_bound({subject, number.value_or(0)});
       entry != histories_.end() && entry->first.first == subject; ++entry) {
    if (number && entry->first.second != number) break;
    error += entry->second.error;
    size += entry->second.size;
  }
  return size == 0 ? std::nullopt : std::optional(relative_error_in(subject, error, size));
}

}  // namespace amp_regress
