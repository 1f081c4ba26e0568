#include "harness/diagnosis/shadow/wording.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace amp_regress {
namespace {

FindingKind kind_of_damage(Subject subject, const Share& share, const CodePlaces& places) {
  if (subject == Subject::drift) return FindingKind::rounding_error;
  if (subject == Subject::variation || subject == Subject::buckets) {
    return FindingKind::merged_values;
  }
  if (subject == Subject::choices) return FindingKind::cancellation;
  const CodePlace& place = places[share.place];
  const Role role = share.magnifier < 0 ? Role::other : places[share.magnifier].role;
  if (role == Role::periodic || role == Role::grid_sample) return FindingKind::merged_values;
  if (is_addition(role) || compares_along_rows(role) || role == Role::residual_loss) {
    return FindingKind::cancellation;
  }
  const bool accumulates = place.role == Role::add || place.role == Role::addcmul ||
                           place.role == Role::inner_sum || place.site.op.ends_with("mm_");
  return accumulates && share.magnifier < 0 ? FindingKind::long_sums : FindingKind::rounding_error;
}

std::string place_in_words(const Site& site, const CodePlaces& places) {
  const SourceLine& source = site.code.source;
  if (!source.file.empty() && !places.is_layer_call(site)) return describe(source);
  return site.path().empty() ? site.op : "module " + site.path();
}

std::string_view magnifier_in_words(Role role) {
  if (role == Role::periodic) return "sine or cosine";
  if (role == Role::exponential) return "exponential";
  if (role == Role::softmax) return "softmax";
  if (role == Role::spread) return "variance";
  return is_addition(role) || role == Role::residual_loss ? "difference" : "code";
}

std::string consequence_of(Subject subject, const Share& share, const CodePlaces& places) {
  if (subject == Subject::drift) {
    return ": in fp32 these writes to a frozen tensor cancel, but their roundings stay, and add up "
           "from step to step";
  }
  if (subject == Subject::variation) return ": that is as much as the output varies";
  if (subject == Subject::choices) return ": that changes how the scores rank";
  if (share.magnifier < 0) return "";
  const CodePlace& magnifier = places[share.magnifier];
  return fmt::format(": the {} at {} then multiplies the relative error by {:.0f}",
                     magnifier_in_words(magnifier.role), place_in_words(magnifier.site, places),
                     share.gain);
}

}  // namespace

std::string subject_in_words(Subject subject) {
  return std::array{"the gradients",
                    "the gradients that the optimiser gets",
                    "the choices",
                    "the outputs",
                    "the variations within the outputs",
                    "after one step, the frozen values",
                    "the comparisons' answers",
                    "the buckets",
                    "one module's gradients",
                    "the signs and masks that follow"}
      .at(static_cast<std::size_t>(subject));
}

std::string origin_in_words(const Site& site, const CodePlaces& places) {
  if (site.code.source.file.empty()) return "this op";
  return places.is_layer_call(site) ? "this layer" : "this line";
}

Finding finding_for(Subject subject, std::span<const Share> shares, Effect effect,
                    const CodePlaces& places) {
  const CodePlace& place = places[shares[0].place];
  effect.subject = subject_in_words(subject);
  effect.exact = origin_in_words(place.site, places);
  for (const Share& other : shares.subspan(1)) {
    effect.exact += (&other == &shares.back() ? " and " : ", ") +
                    place_in_words(places[other.place].site, places);
  }
  const FindingKind kind = kind_of_damage(subject, shares[0], places);
  return {.kind = kind,
          .cause = kind == FindingKind::long_sums ? Cause::sum_rounded_away : Cause::lost_precision,
          .site = place.site,
          .size = std::min(effect.error, 1.0),
          .text = fmt::format("computing in {} moves values near {:.5g} by about {:.2g}{}",
                              name_of(place.format), place.size, place.own_error,
                              consequence_of(subject, shares[0], places)),
          .effect = std::move(effect)};
}

}  // namespace amp_regress
