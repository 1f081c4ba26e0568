#include "harness/diagnosis/shadow/subjects.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

bool is_broken_ranking(const Deviation& choices) {
  const double share =
      choices.ranks_data ? thresholds::harmful_bucket_error : thresholds::broken_choice_error;
  return choices.blame.error >=
         std::max(thresholds::fewest_wrong_choices, share * choices.blame.size);
}

// As a relative error: 0.16% for bf16.
double one_rounding_to(Format format) { return std::ldexp(0.21, -limits_of(format).fraction_bits); }

bool is_whole(Subject subject) {
  return subject == Subject::gradients || subject == Subject::outputs;
}

double limit_for(Subject subject, const Blame& blame, const CodePlaces& places) {
  const SubjectRule& rule = rule_of(subject);
  const Origin& first = places.origin(blame.shares[0].origin);
  if (subject == Subject::margins) {
    const bool is_one_line = blame.shares[0].part >= thresholds::culprits_share * blame.error;
    return is_one_line && !first.is_layer ? rule.harmful_error : SubjectRule::never;
  }
  double limit = rule.harmful_error;
  double magnified = 0;
  double lost = 0;
  double beside_layers = 0;
  double ahead_of_layers = 0;
  for (const Share& share : blame.shares) {
    if (share.gain >= thresholds::harmful_gain) magnified += share.part;
    if (places.origin(share.origin).loss != DigitLoss::none) lost += share.part;
    if (places.origin(share.origin).is_layer) continue;
    beside_layers += share.part;
    if (!share.has_passed_layer) ahead_of_layers += share.part;
  }
  if (subject == Subject::comparisons &&
      ahead_of_layers >= thresholds::overwhelming_share * blame.error) {
    limit = rule.if_digits_were_lost;
  }
  if (2 * magnified >= blame.error) limit = std::min(limit, rule.if_magnified);
  if (beside_layers >= thresholds::overwhelming_share * blame.error && is_whole(subject)) {
    const double roundings =
        thresholds::overwhelming_roundings * one_rounding_to(places[blame.shares[0].place].format);
    limit = std::min(limit, std::max(rule.if_digits_were_lost, roundings));
  }
  if (first.loss == DigitLoss::none || 2 * lost < blame.error) return limit;
  const bool disagrees = first.loss == DigitLoss::disagreement && subject == Subject::gradients;
  return disagrees ? 0 : std::min(limit, rule.if_digits_were_lost);
}

}  // namespace

const SubjectRule& rule_of(Subject subject) {
  using namespace thresholds;
  using enum EffectOn;
  using enum Counts;
  constexpr double never = SubjectRule::never;
  constexpr double any = std::numeric_limits<double>::min();
  static constexpr auto rules = std::to_array<SubjectRule>({
      {"the differences between examples", outputs, always, harmful_feature_error},
      {"the ratios", outputs, always, harmful_ratio_error},
      {"the gradients", gradients, always, harmful_gradient_error, harmful_magnified_error,
       harmful_error_from_lost_digits},
      {"the gradients that the optimiser gets", gradients, always, harmful_gradient_error,
       harmful_magnified_error, harmful_error_from_lost_digits},
      {"the choices", choices, if_used, harmful_choice_error},
      {"the outputs", outputs, in_inference, harmful_output_error, harmful_magnified_error,
       harmful_error_from_lost_digits},
      {"the variations within the outputs", outputs, in_inference, harmful_variation_error},
      {"after one step, the frozen values", state, always, any},
      {"the optimiser's step sizes", state, always, harmful_gradient_error},
      {"the comparisons' answers", choices, if_used, never, harmful_comparison_error,
       harmful_comparison_error},
      {"the buckets", choices, if_used, harmful_bucket_error},
      {"the integers", choices, always, harmful_bucket_error},
      {"the integers", choices, always, any},
      {"the likelihoods", outputs, always, harmful_margin_error},
      {"the results", outputs, in_inference, never, never, lost_digits},
      {"the results", outputs, without_model, never, never, lost_digits},
      {"the gradients", gradients},
      {"one module's gradients", gradients, always, never, never, harmful_magnified_error},
      {"the signs and masks that follow", choices, always, never, never, harmful_comparison_error},
  });
  return rules.at(static_cast<std::size_t>(subject));
}

void Deviation::add(const Deviation& other) {
  blame.add_shares(other.blame, other.blame.error);
  blame.error += other.blame.error;
  blame.size += other.blame.size;
  std::ranges::transform(left, other.left, left.begin(), std::plus{});
  is_evaluation = other.is_evaluation;
}

double relative_error_in(Subject subject, double error, double size) {
  if (size == 0) return 0;
  return rule_of(subject).on == EffectOn::choices ? error / size : std::sqrt(error / size);
}

Blame of_lines_that_lost_digits(Blame blame, const CodePlaces& places) {
  const auto kept = std::ranges::remove_if(blame.shares, [&](const Share& share) {
    const Origin& origin = places.origin(share.origin);
    return origin.loss == DigitLoss::none || origin.is_layer;
  });
  blame.shares.erase(kept.begin(), kept.end());
  double sum = 0;
  for (const Share& share : blame.shares) sum += share.part;
  for (Share& share : blame.shares) share.part *= blame.error / sum;
  return blame;
}

bool is_harmful(Subject subject, const Deviation& deviation, double largest_size,
                const CodePlaces& places) {
  const Blame& blame = deviation.blame;
  // Rounding to fp8 is coarse on purpose.
  if (blame.shares.empty() || is_fp8(places[blame.shares[0].place].format)) return false;
  const bool shrinks = subject == Subject::gradients || subject == Subject::module_gradients;
  if (relative_error_in(subject, blame.error, shrinks ? largest_size : blame.size) <
      limit_for(subject, blame, places)) {
    return false;
  }
  if (rule_of(subject).on != EffectOn::choices) return true;
  if (subject != Subject::choices) return blame.error >= thresholds::fewest_wrong_choices;
  const Share& share = blame.shares[0];
  const bool has_lost_digits = deviation.scores.relative_error() >= thresholds::lost_digits &&
                               !share.has_passed_layer && !places.origin(share.origin).is_layer &&
                               blame.error > 1.5;
  return is_broken_ranking(deviation) || has_lost_digits ||
         ((deviation.is_trained_on || deviation.is_in_module) &&
          blame.size >= thresholds::fewest_choices &&
          deviation.scores.relative_error() >= thresholds::harmful_score_noise);
}

}  // namespace amp_regress
