#include "harness/diagnosis/shadow/ledger.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>
#include <utility>

#include "harness/diagnosis/shadow/wording.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

bool is_cure(const Effect& effect) {
  return effect.without <= thresholds::left_by_a_cure * effect.error;
}

bool includes(const Suspect& suspect, int origin) {
  return std::ranges::binary_search(suspect, origin);
}

bool is_idle(Counts counts, const Deviation& deviation, Stage stage) {
  if (counts == Counts::without_model) return stage != Stage::setting_up;
  return stage == Stage::training && (counts == Counts::in_inference ||
                                      (counts == Counts::if_used && !deviation.is_trained_on));
}

}  // namespace

bool Ledger::is_exact_in(std::size_t version, int origin) const {
  return version <= suspects_.size() && includes(suspects_[version - 1].second, origin);
}

void Ledger::choose_suspects(const std::vector<Finding>& patterns) {
  std::map<std::string, std::set<int>> origins;
  std::vector<std::string> identities;
  for (const Finding& finding : patterns) {
    if (finding.reach == Reach::none) continue;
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

bool Ledger::is_absent(int origin, const Blame& blame) const {
  return !places_->has_run_in_this_step(origin) &&
         std::ranges::count(blame.shares, origin, &Share::origin) == 0;
}

void Ledger::judge(Subject subject, const Deviation& deviation, History& history) const {
  const Blame& blame = deviation.blame;
  const bool does_harm = is_harmful(subject, deviation, history.largest_size, *places_);
  // Other code, such as a script's own reference in fp32, does not clear the line.
  if (!does_harm && history.culprit && is_absent(history.culprit->shares[0].origin, blame)) return;
  ++history.steps;
  const int in_a_row = std::exchange(history.latest_in_a_row, 0);
  if (!does_harm) return;

  const double error = relative_error_in(subject, blame.error, blame.size);
  const bool is_ruinous = subject == Subject::gradients &&
                          !places_->origin(blame.shares[0].origin).is_layer &&
                          relative_error_in(subject, blame.error, history.largest_size) >=
                              thresholds::ruinous_gradient_error;
  Culprit culprit{.effect = {.on = rule_of(subject).on, .error = error}};
  const auto tested = std::ranges::find_if(
      suspects_, [&](const auto& one) { return includes(one.second, blame.shares[0].origin); });
  double explained = 0;
  for (const Share& share : blame.shares) {
    const bool is_named =
        tested != suspects_.end()
            ? includes(tested->second, share.origin)
            : std::ssize(culprit.shares) < thresholds::most_culprits &&
                  (culprit.shares.empty() ||
                   share.part >= (1 - thresholds::culprits_share) / 4 * blame.error);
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
    if (!(culprit.effect.without <= thresholds::left_by_a_cure * error) && !is_ruinous) {
      history.was_refuted = true;
      return;
    }
  } else {
    if (explained < thresholds::culprits_share && !is_ruinous) return;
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
      share.showed_at >= 0 || share.part >= thresholds::telling_share * gradients.error;
  const double limit = share.gain >= thresholds::harmful_gain ? thresholds::harmful_magnified_error
                                                              : thresholds::telling_gradient_error;
  if (!stands_out || error < limit) return;
  worst_rounding_ = {
      .site = places_->site_now(share.place),
      .kind = FaultKind::rounding,
      .result = {.name = "result", .dtype = std::string(name_of((*places_)[share.place].format))},
      .share = error};
  const int showed_at = share.magnifier >= 0 ? share.magnifier : share.showed_at;
  if (showed_at >= 0) worst_rounding_->showed_at = places_->site_now(showed_at);
}

void Ledger::note_help(Subject subject, const Deviation& deviation) {
  const double error = relative_error_in(subject, deviation.blame.error, deviation.blame.size);
  const bool is_count = rule_of(subject).on == EffectOn::choices;
  if (subject == Subject::feature && error < thresholds::harmful_feature_error) return;
  if (error == 0 || (is_count && error < thresholds::notable_decision_error)) return;
  for (std::size_t i = 0; i < suspects_.size(); ++i) {
    const double without =
        relative_error_in(subject, deviation.left.at(i + 1), deviation.blame.size);
    Test& test = tests_[suspects_[i].first];
    test.was_followed |= std::abs(without - error) > 1e-6 * error;
    if (!(without < thresholds::left_by_no_help * error)) continue;
    // A part, such as one module, is only quoted if the line is no cure for the whole.
    const auto merit = [](Subject of, const Effect& effect) {
      return std::tuple(
          is_cure(effect),
          of >= Subject::gradients && of < Subject::integers && of != Subject::variation,
          effect.error - effect.without);
    };
    const Effect effect{.on = rule_of(subject).on, .error = error, .without = without};
    if (test.help && merit(test.helped, *test.help) >= merit(subject, effect)) continue;
    test.help = effect;
    test.helped = subject;
  }
}

Deviation& Ledger::result_at(Subject subject, int place, const Source& blame,
                             std::span<const Source> inputs) {
  for (const Source& input : inputs) results_.erase(input);
  return (results_[blame] = {{subject, place}, {}}).second;
}

void Ledger::end_step(Stage stage, bool is_partial) {
  trains_ = stage == Stage::training;
  std::map<Key, Deviation> step = std::exchange(step_, {});
  for (const auto& [blame, result] : std::exchange(results_, {}))
    step[result.first].add(result.second);
  if (auto others = step.extract({Subject::other_gradients, 0})) {
    step.try_emplace({Subject::gradients, 0}, std::move(others.mapped()));
  }
  // The scaler skips such a step, or else it has a fault.
  const auto is_broken = [](const auto& entry) { return !std::isfinite(entry.second.blame.error); };
  if (std::ranges::any_of(step, is_broken)) return;
  for (auto& [key, deviation] : step) {
    const Subject subject = key.first;
    const Counts counts = deviation.is_evaluation ? Counts::always : rule_of(subject).counts;
    if (deviation.blame.size == 0 || is_idle(counts, deviation, stage)) continue;
    if (needs_test(subject)) {
      deviation.blame = of_lines_that_lost_digits(deviation.blame, *places_);
    }
    History& history = histories_[key];
    history.largest_size = std::max(history.largest_size, deviation.blame.size);
    if (is_partial && !is_harmful(subject, deviation, history.largest_size, *places_)) continue;
    history.error += deviation.blame.error;
    history.size += deviation.blame.size;
    history.needs_inference = !trains_ && counts != Counts::always;
    judge(subject, deviation, history);
    note_help(subject, deviation);
    if (subject == Subject::gradients) note_rounding(deviation.blame);
  }
  for (const auto& [identity, origins] : suspects_) ++tests_[identity].steps;
}

std::vector<const std::pair<const Ledger::Key, Ledger::History>*> Ledger::damaged() const {
  std::vector<const std::pair<const Key, History>*> all;
  for (const auto& entry : histories_) {
    const History& history = entry.second;
    if (!history.culprit || (history.needs_inference && trains_)) continue;
    const Effect& effect = history.culprit->effect;
    // A deep, fresh network magnifies the roundings of all its layers, and the first ones most.
    const Share& first = history.culprit->shares[0];
    const bool may_be_chaos = effect.on == EffectOn::gradients && first.magnifier < 0 &&
                              places_->origin(first.origin).is_layer;
    const bool was_refuted = effect.is_estimate &&
                             (history.was_refuted || may_be_chaos || needs_test(entry.first.first));
    const bool persists =
        2 * history.damaged_steps >= history.steps || history.latest_in_a_row >= 2;
    // An estimate only stands if no later step could have tested it.
    const bool has_faded = effect.is_estimate && history.latest_in_a_row == 0;
    if (persists && !was_refuted && !has_faded) all.push_back(&entry);
  }
  return all;
}

bool Ledger::follow_up(Finding& suspicion) const {
  const auto found = tests_.find(identity_of(suspicion));
  if (found == tests_.end()) return true;
  const Test& test = found->second;
  if (suspicion.reach == Reach::part && !(test.help && is_cure(*test.help))) return true;
  if (!test.help) return !test.was_followed;
  suspicion.effect = *test.help;
  suspicion.effect.subject = rule_of(test.helped).words;
  suspicion.effect.cure = "with " + origin_in_words(suspicion.site, *places_) + " in fp32";
  suspicion.reach = Reach::none;
  return true;
}

std::vector<Finding> Ledger::with_measurements(std::vector<Finding> patterns) const {
  std::vector<Finding> findings;
  std::set<int> named;
  for (Finding& finding : patterns) {
    if (finding.reach != Reach::none && !follow_up(finding)) continue;
    named.insert(places_->origin_of(finding.site));
    findings.push_back(std::move(finding));
  }
  for (const auto* const entry : damaged()) {
    const Culprit& culprit = *entry->second.culprit;
    const auto is_named = [&](int origin) { return named.contains(origin); };
    const std::vector<Finding> own =
        findings_for(entry->first.first, culprit.shares, culprit.effect, *places_);
    for (const Finding& one : own) {
      const int origin = places_->origin_of(one.site);
      for (Finding& other : findings) {
        if (places_->origin_of(other.site) == origin &&
            std::exchange(other.reach, Reach::none) != Reach::none) {
          other.effect = one.effect;
        }
      }
      const bool is_known =
          own.size() > 1 ? is_named(origin) : std::ranges::any_of(culprit.origins, is_named);
      if (!is_known) findings.push_back(one);
    }
    named.insert(culprit.origins.begin(), culprit.origins.end());
  }
  // A line that makes only a small part of an error comes after those that make most of one.
  std::ranges::stable_partition(findings, is_cure, &Finding::effect);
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

std::optional<double> Ledger::largest_error_of(Subject subject) const {
  std::optional<double> largest;
  for (const auto& [key, history] : histories_) {
    if (key.first == subject) largest = std::max(largest, error_of(subject, key.second));
  }
  return largest;
}

}  // namespace amp_regress
