#include "harness/diagnosis/shadow/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

FindingKind kind_of_damage(Subject subject, const Share& share, const CodePlaces& places) {
  if (subject == Subject::drift || subject == Subject::step_sizes || subject == Subject::wraps)
    return FindingKind::rounding_error;
  if (places[share.place].takes_eps_of_bf16) return FindingKind::rounding_error;
  const Origin& origin = places.origin(share.origin);
  if (origin.loss == DigitLoss::disagreement) return FindingKind::disagreement;
  if (subject == Subject::variation || subject == Subject::buckets ||
      subject == Subject::integers || subject == Subject::feature) {
    return FindingKind::merged_values;
  }
  if (subject == Subject::choices || subject == Subject::margins) return FindingKind::cancellation;
  const CodePlace& place = places[share.place];
  const int magnifier = origin.loss == DigitLoss::none ? share.magnifier : origin.lost_at;
  const Role role = magnifier < 0 ? Role::other : places[magnifier].role;
  if (role == Role::periodic || role == Role::grid_sample) return FindingKind::merged_values;
  if (is_addition(role) || compares_along_rows(role) || role == Role::residual_loss ||
      origin.loss == DigitLoss::cancellation) {
    return FindingKind::cancellation;
  }
  const bool accumulates = place.role == Role::add || place.role == Role::addcmul ||
                           place.role == Role::inner_sum || place.site.op.ends_with("mm_");
  return accumulates && share.magnifier < 0 ? FindingKind::long_sums : FindingKind::rounding_error;
}

Cause cause_of(FindingKind kind) {
  if (kind == FindingKind::disagreement) return Cause::precisions_disagree;
  return kind == FindingKind::long_sums ? Cause::sum_rounded_away : Cause::lost_precision;
}

std::string place_in_words(const Site& site, const CodePlaces& places) {
  const SourceLine& source = site.code.source;
  if (!source.file.empty() && !places.is_layer_call(site)) return describe(source);
  return site.path().empty() ? site.op : "module " + site.path();
}

std::string_view magnifier_in_words(Role role) {
  if (role == Role::periodic) return "sine or cosine";
  if (role == Role::exponential) return "exponential";
  if (role == Role::logarithm) return "logarithm";
  if (role == Role::softmax) return "softmax";
  if (role == Role::spread) return "variance";
  return is_addition(role) || role == Role::residual_loss ? "difference" : "value";
}

std::string deed_in_words(const CodePlace& place) {
  if (place.takes_eps_of_bf16) return "bf16's own eps";
  return fmt::format("{} in {}",
                     place.reads_stored_rounding ? "storing what this line reads" : "computing",
                     name_of(place.format));
}

std::string consequence_of(Subject subject, const Share& share, const CodePlaces& places) {
  if (subject == Subject::drift) {
    return ": in fp32 these writes to a frozen tensor cancel, but their roundings stay, and add up "
           "from step to step";
  }
  if (subject == Subject::step_sizes) {
    return ": small values of the optimiser's state become 0, and it divides by their root";
  }
  if (subject == Subject::variation) return ": that is as much as the output varies";
  if (subject == Subject::choices) return ": that changes how the scores rank";
  if (subject == Subject::margins) {
    return ": a copy of the model is subtracted from these, and the difference is smaller than "
           "that";
  }
  if (subject == Subject::integers) return ": these values stand for integers";
  if (subject == Subject::wraps) return ": the largest no longer fit their integer type, and wrap";
  if (subject == Subject::feature) return ": one column of this input varies by little more";
  if (const Origin& origin = places.origin(share.origin); origin.loss != DigitLoss::none) {
    const CodePlace& use = places[origin.lost_at];
    return origin.loss == DigitLoss::disagreement
               ? fmt::format(": the ratio at {} is 1 in fp32, and only rounding moves it",
                             place_in_words(use.site, places))
               : fmt::format(": that leaves the {} at {} with an error of {}",
                             magnifier_in_words(use.role), place_in_words(use.site, places),
                             percent(origin.noise));
  }
  if (share.magnifier < 0) return "";
  const CodePlace& magnifier = places[share.magnifier];
  return fmt::format(": the {} at {} then multiplies the relative error by {:.0f}",
                     magnifier_in_words(magnifier.role), place_in_words(magnifier.site, places),
                     share.gain);
}

}  // namespace

std::string origin_in_words(const Site& site, const CodePlaces& places) {
  if (site.code.source.file.empty()) return "this op";
  return places.is_layer_call(site) ? "this layer" : "this line";
}

namespace {

Finding finding_at(const Share* first, Subject subject, std::span<const Share> shares,
                   Effect effect, const CodePlaces& places) {
  const CodePlace& place = places[first->place];
  effect.subject = rule_of(subject).words;
  std::string lines = origin_in_words(place.site, places);
  std::size_t others = shares.size() - 1;
  for (const Share& other : shares) {
    if (&other == first) continue;
    lines += (--others == 0 ? " and " : ", ") + place_in_words(places[other.place].site, places);
  }
  effect.cure = fmt::format("with {} in fp32", lines);
  const FindingKind kind = kind_of_damage(subject, *first, places);
  effect.is_estimate = effect.is_estimate || place.reads_stored_rounding;
  const std::string consequence = effect.without > thresholds::left_by_a_cure * effect.error
                                      ? ": that is only the largest of many roundings, and all the "
                                        "lines around it need more digits too"
                                      : consequence_of(subject, *first, places);
  return {.kind = kind,
          .cause = cause_of(kind),
          .site = place.site,
          .size = std::min(effect.error, 1.0),
          .text = fmt::format("{} moves values of typical size {:.4g} by about {:.2g}{}",
                              deed_in_words(place), place.size, place.own_error, consequence),
          .effect = std::move(effect)};
}

}  // namespace

std::vector<Finding> findings_for(Subject subject, std::span<const Share> shares,
                                  const Effect& effect, const CodePlaces& places) {
  // Of the large roundings, the earliest after the last layer is the one to mend: the lines that
  // follow it then get fp32 values too.
  const Share* first = shares.data();
  const auto rank = [&](const Share& share) {
    const bool is_ordinary = places.origin(share.origin).is_layer || share.has_passed_layer;
    return std::pair(is_ordinary, is_ordinary ? 0 : share.place);
  };
  for (const Share& share : shares) {
    // What a frozen tensor gains and loses again has the same roundings both times.
    const bool is_large = subject != Subject::drift && 3 * share.part >= shares[0].part;
    if (is_large && rank(share) < rank(*first)) first = &share;
  }
  std::vector<Finding> findings{finding_at(first, subject, shares, effect, places)};
  const int first_lost_at = places.origin(first->origin).lost_at;
  std::set<int> victims{first_lost_at};
  for (const Share& share : shares) {
    const Origin& origin = places.origin(share.origin);
    const bool lies_apart = share.place > first_lost_at || origin.lost_at < first->place;
    if (origin.loss == DigitLoss::cancellation && lies_apart &&
        victims.insert(origin.lost_at).second) {
      findings.push_back(finding_at(&share, subject, shares, effect, places));
    }
  }
  return findings;
}

}  // namespace amp_regress
