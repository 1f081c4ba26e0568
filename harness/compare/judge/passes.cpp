#include "harness/compare/judge/passes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness/compare/judge/allowances.h"
#include "harness/compare/judge/origin.h"

namespace amp_regress {
namespace {

/// A pair with its relative distance, and how much of that rounding could explain.
struct Held {
  const ProbePair* pair = nullptr;
  double error = 0;
  double allowed = 0;
  bool is_exact = false;  ///< Both twins are what fp32 would give.

  [[nodiscard]] bool is_finite_in_one() const {
    return (pair->a->sketch.nonfinite > 0) != (pair->b->sketch.nonfinite > 0);
  }
  [[nodiscard]] bool differs() const { return error > allowed || is_finite_in_one(); }
};

double share_of(double part, double whole) { return whole > 0 ? part / whole : 0; }

double median_error(std::span<const Held> all) {
  std::vector<double> errors;
  for (const Held& one : all) errors.push_back(one.error);
  std::ranges::sort(errors);
  return errors.empty() ? 0 : errors[(errors.size() - 1) / 2];
}

// Most scripts seed only the generators that they use, so the others differ in any two runs.
std::string other_generators(const PairedStep& step) {
  std::vector<std::string_view> names;
  for (const auto& [name, value] : step.a.facts) {
    const auto both = step.fact(name);
    if (name.ends_with(step_facts::generator) && both && (*both)[0] != (*both)[1]) {
      names.push_back(name);
    }
  }
  return names.empty()
             ? ""
             : fmt::format(" If they are drawn at random, these are in another state: {}.",
                           fmt::join(names, ", "));
}

class Passes {
 public:
  Passes(const PairedStep& step, StartOfStep start, bool of_evaluation)
      : step_(step), start_(start), of_evaluation_(of_evaluation) {
    for (const ProbePair& pair : step.pairs(ProbeKind::output)) {
      if (step.a.trains && pair.a->is_evaluation != of_evaluation) continue;
      // While all bits agree, so do the twins' faults.
      const Held held = output_of(pair);
      has_same_bits_ = has_same_bits_ && pair.has_same_bits();
      if (has_same_bits_) shared_lapses_ = std::max(shared_lapses_, lapses_of(pair));
      outputs_.push_back(held);
    }
    has_same_bits_ = has_same_bits_ && !outputs_.empty();
    for (const ProbePair& pair : step.pairs(ProbeKind::gradient)) {
      if (pair.a->sketch.nonfinite + pair.b->sketch.nonfinite == 0) finite_.push_back(pair);
    }
  }

  [[nodiscard]] PassesVerdict verdict() const;
  [[nodiscard]] const Held* differing_result() const;
  [[nodiscard]] RunDifference in_forward_pass(const Held& result) const;

 private:
  static int lapses_of(const ProbePair& pair) { return std::max(pair.a->lapses, pair.b->lapses); }
  [[nodiscard]] bool is_exact(const ProbePair& pair) const {
    return start_ == StartOfStep::same && lapses_of(pair) <= shared_lapses_;
  }
  [[nodiscard]] double choice_error() const {
    return allowances::decisions * std::hypot(step_.a.choice_error, step_.b.choice_error);
  }
  static double for_twins(const ProbePair& pair);
  [[nodiscard]] std::vector<Held>::const_iterator first_on_way_to(const Held& result) const;
  [[nodiscard]] RunDifference with_source(RunDifference found, const ProbePair& pair,
                                          const OpOrigin& origin) const;
  [[nodiscard]] Held output_of(const ProbePair& pair) const;
  [[nodiscard]] std::optional<Held> loss(double factor) const;
  [[nodiscard]] std::vector<Held> gradients(double factor) const;
  [[nodiscard]] double factor() const;
  [[nodiscard]] RunDifference in_backward_pass(std::span<const Held> all, double factor) const;
  [[nodiscard]] RunDifference by_factor(double factor) const;
  [[nodiscard]] std::optional<RunDifference> nonfinite_gradient() const;
  [[nodiscard]] RunDifference difference_of(const Held& held, std::string phase, std::string kind,
                                            const std::string& what) const;

  const PairedStep& step_;
  StartOfStep start_;
  bool of_evaluation_;
  bool has_same_bits_ = true;  ///< In all outputs.
  int shared_lapses_ = 0;
  std::vector<Held> outputs_;
  std::vector<ProbePair> finite_;  ///< Of the gradients.
};

double Passes::for_twins(const ProbePair& pair) {
  const double gap = share_of(pair.gap(), pair.distance.size);
  return allowances::share_of_gap * gap +
         (gap > 0 ? allowances::least_for_twins : allowances::least_without_twins);
}

Held Passes::output_of(const ProbePair& pair) const {
  Held held{&pair, pair.distance.relative(), for_twins(pair), is_exact(pair)};
  if (!held.is_exact) {
    held.allowed += allowances::gaps * share_of(pair.gap(), pair.distance.size) +
                    allowances::roundings_in_forward * step_.rounding() + choice_error();
  }
  return held;
}

std::optional<Held> Passes::loss(double factor) const {
  if (step_.pairs(ProbeKind::loss).empty()) return std::nullopt;
  const ProbePair& pair = step_.pairs(ProbeKind::loss)[0];
  const double size =
      std::max(pair.a->sketch.norm_of_sums(), factor * pair.b->sketch.norm_of_sums());
  const double apart = distance_between(pair.a->sketch, pair.b->sketch, false, factor)->apart;
  Held held = output_of(pair);
  held.error = share_of(apart, size);
  held.allowed = (held.allowed + allowances::least_for_loss + choice_error()) *
                 std::max(1.0, share_of(1, size));
  // One number's gap may be small by chance.
  if (!held.is_exact && !outputs_.empty()) held.allowed += outputs_.back().allowed;
  return held;
}

std::vector<Held> Passes::gradients(double factor) const {
  double values = 0;
  double gaps = 0;
  for (const ProbePair& pair : finite_) {
    values += static_cast<double>(pair.a->sketch.count);
    gaps += pair.a->sketch.gap_squares + factor * factor * pair.b->sketch.gap_squares;
  }
  const double whole = distance_over(finite_, factor).size;
  const double usual_gap = share_of(std::sqrt(gaps), whole);
  const double least =
      gaps > 0 ? allowances::least_for_gradients : allowances::least_for_gradients_without_twins;
  std::vector<Held> all;
  for (const ProbePair& pair : finite_) {
    const Distance distance = *distance_between(pair.a->sketch, pair.b->sketch, false, factor);
    const double gap = std::max(pair.a->sketch.gap(), std::abs(factor) * pair.b->sketch.gap());
    // A gradient that is 0 in exact arithmetic, as a key's bias has, holds nothing but noise.
    const double usual_size = whole * std::sqrt(static_cast<double>(pair.a->sketch.count) / values);
    double allowed = allowances::share_of_gap * gap + least * (distance.size + usual_size / 4);
    const double masks = allowances::decisions * std::hypot(pair.a->mask_error, pair.b->mask_error);
    if (!has_same_bits_ && masks + choice_error() > 0) {
      allowed += (masks + choice_error()) * distance.size + allowances::gaps * gap;
    }
    if (!is_exact(pair)) {
      allowed += allowances::gaps * (gap + usual_gap * distance.size) +
                 allowances::roundings_in_gradients * step_.rounding() * distance.size;
    }
    all.push_back({&pair, distance.relative(), share_of(allowed, distance.size), is_exact(pair)});
  }
  return all;
}

double Passes::factor() const {
  const double found = common_factor(finite_);
  const bool are_exact = std::ranges::all_of(finite_, [&](auto& pair) { return is_exact(pair); });
  const double least = allowances::least_for_gradients_without_twins +
                       (are_exact ? 0 : allowances::roundings_in_gradients * step_.rounding());
  const double rest = distance_over(finite_, found).relative();
  const double off = std::abs(found - 1) / std::max(1.0, std::abs(found));
  return off > std::max(least + choice_error(), allowances::clear_factor * rest) ? found : 1;
}

// After a lapse the results can only be held loosely. They still count if the difference was there
// at the last output that could be held closely.
const Held* Passes::differing_result() const {
  bool began_earlier = false;
  for (const Held& one : outputs_) {
    if (one.is_exact) began_earlier = one.differs();
  }
  const auto found = std::ranges::find_if(outputs_, [&](const Held& one) {
    return one.pair->a->is_outermost && one.pair->b->is_outermost &&
           (one.differs() || (began_earlier && one.error > for_twins(*one.pair)));
  });
  return found == outputs_.end() ? nullptr : &*found;
}

RunDifference Passes::difference_of(const Held& held, std::string phase, std::string kind,
                                    const std::string& what) const {
  const std::string text =
      held.is_finite_in_one()
          ? fmt::format("{} is not finite in {}.", what, held.pair->a->sketch.nonfinite ? 'A' : 'B')
          : fmt::format("{} differs by {}, and rounding explains up to {}.", what,
                        share_text(held.error), share_text(held.allowed));
  RunDifference found = step_.difference_at(*held.pair, std::move(phase), std::move(kind), text);
  found.error = held.error;
  found.allowed = held.allowed;
  return found;
}

std::vector<Held>::const_iterator Passes::first_on_way_to(const Held& result) const {
  // A difference that a later output no longer has is not the one that reached the result.
  auto first = std::ranges::find_if(outputs_, &Held::differs);
  for (auto one = first; one != outputs_.end() && &*one != &result; ++one) {
    const std::string_view name = one->pair->name();
    const bool encloses = first != outputs_.end() && first->pair->name().starts_with(name) &&
                          first->pair->name().substr(name.size()).starts_with('.');
    if (one > first && encloses && one->error < first->error * allowances::unseen_by_loss * 10 &&
        !one->differs()) {
      first = std::find_if(one, outputs_.end(), [](const Held& x) { return x.differs(); });
    }
  }
  return first;
}

// Names the batch or the random draws, where the difference begins with those.
RunDifference Passes::with_source(RunDifference found, const ProbePair& pair,
                                  const OpOrigin& origin) const {
  const Probe* const cause = origin.probe();
  const bool is_op_change = origin.a != nullptr && origin.b != nullptr &&
                            origin.a->site.arguments != origin.b->site.arguments;
  for (const ProbeKind kind : {ProbeKind::input, ProbeKind::draw}) {
    if (cause != nullptr && (cause->kind != kind || is_op_change)) continue;
    for (const ProbePair& source : step_.pairs(kind)) {
      const bool is_it =
          cause == nullptr ? source.a < pair.a : cause == source.a || cause == source.b;
      if (is_it && !are_a_rounding_apart(source.a->sketch, source.b->sketch)) {
        return other_values_in(step_, source);
      }
    }
    if (cause != nullptr) {
      found.kind = kind == ProbeKind::input ? "batch" : "random";
      found.text =
          (kind == ProbeKind::input ? "The batches differ. " : "The random draws differ. ") +
          found.text;
    }
  }
  return found;
}

RunDifference Passes::in_forward_pass(const Held& result) const {
  const auto first = first_on_way_to(result);
  const Held& start = first == outputs_.end() ? result : *first;
  const ProbePair& pair = *start.pair;
  const bool is_loss = pair.a->kind == ProbeKind::loss;
  const std::string module = step_.names.shown(pair.name());
  RunDifference found = difference_of(
      start, "forward", is_loss ? "loss" : "output",
      is_loss ? "The loss" : (module.empty() ? "The output" : "The output of " + module));
  if (is_loss)
    found.text += fmt::format(" A has {:.6g}, and B {:.6g}.", step_.a.loss, step_.b.loss);
  if (const double error = distance_over(finite_).relative(); !of_evaluation_ && error > 0) {
    found.text += fmt::format(" The gradients end up {} apart.", share_text(error));
  }
  if (of_evaluation_) found.text += " That pass ran without gradients.";

  const bool has_other_shapes = outputs_.empty() && !step_.only_in_a(ProbeKind::output).empty();
  const double noise = median_error(std::span(outputs_.begin(), first));
  const OpOrigin origin =
      has_other_shapes ? OpOrigin{} : origin_of(step_, pair, start.error, noise);
  place_at_origin(found, step_, pair, origin);
  const auto moved = std::adjacent_find(outputs_.begin(), first, [&](auto& before, auto& one) {
    return only_moves_rows(step_, *before.pair, *one.pair);
  });
  if (moved != first) {
    const ProbePair& shifted = *std::next(moved)->pair;
    place_at_origin(found, step_, shifted, {});
    found.text = fmt::format("The rows that {} gives are in another order. {}",
                             step_.names.shown(shifted.name()), found.text);
    return found;
  }
  if (has_other_shapes) found.text += " The batches have other shapes, so no module was compared.";
  return with_source(std::move(found), pair, origin);
}

RunDifference Passes::in_backward_pass(std::span<const Held> all, double factor) const {
  const auto first = std::ranges::find_if(all, &Held::differs);
  RunDifference found = difference_of(*first, "backward", "gradient",
                                      "The gradient of " + step_.names.shown(first->pair->name()));
  if (auto scaled = other_gain_in_backward(step_, factor)) {
    scaled->text += ' ' + found.text;
    return *scaled;
  }
  const double noise = std::max(median_error(all.first(first - all.begin())),
                                has_same_bits_ ? 0 : first->allowed / allowances::decisions / 4);
  place_at_origin(found, step_, *first->pair,
                  origin_of(step_, *first->pair, first->error, noise, factor));
  return found;
}

RunDifference Passes::by_factor(double factor) const {
  const auto plain = loss(1);
  const bool is_in_loss = plain && plain->differs();
  const std::vector<Held> all = gradients(1);
  RunDifference found{.step = step_.number, .phase = "backward"};
  if (is_in_loss) {
    found = in_forward_pass(*plain);
  } else if (std::ranges::any_of(all, &Held::differs)) {
    found = in_backward_pass(all, 1);
  }
  found.kind = "gradient_factor";
  found.text =
      fmt::format("B's gradients are A's times a constant factor of {:.4g}. ", 1 / factor) +
      (is_in_loss
           ? fmt::format("The loss is {:.6g} in A, and {:.6g} in B.", step_.a.loss, step_.b.loss)
           : "The loss is the same.");
  found.error = distance_over(finite_).relative();
  return found;
}

// In a step that a scaler skips, the skip is what counts.
std::optional<RunDifference> Passes::nonfinite_gradient() const {
  for (const ProbePair& pair : step_.pairs(ProbeKind::gradient)) {
    const Held held{&pair, pair.distance.relative()};
    if (!held.is_finite_in_one() || step_.a.is_skipped || step_.b.is_skipped) continue;
    RunDifference found = difference_of(held, "backward", "gradient",
                                        "The gradient of " + step_.names.shown(pair.name()));
    place_at_origin(found, step_, pair, origin_of(step_, pair, 1, 0));
    return found;
  }
  return std::nullopt;
}

PassesVerdict Passes::verdict() const {
  PassesVerdict verdict{.factor = factor()};
  const std::vector<Held> all = gradients(verdict.factor);
  const bool gradients_differ = std::ranges::any_of(all, &Held::differs);
  const std::optional<Held> held_loss = loss(verdict.factor);
  const Held* result = differing_result();
  const bool loss_differs = held_loss && held_loss->differs() && loss(1)->differs();
  if (result == nullptr && loss_differs) result = &*held_loss;

  if (result != nullptr && step_.a.trains && !gradients_differ && !result->is_finite_in_one()) {
    const double in_gradients = distance_over(finite_, verdict.factor).relative();
    if ((!all.empty() && in_gradients < allowances::unseen_by_gradients * result->error) ||
        (held_loss && held_loss->error < allowances::unseen_by_loss * result->error)) {
      verdict.harmless = in_forward_pass(*result).text + " So training does not feel it.";
      result = nullptr;
    }
  }
  if (result != nullptr) {
    verdict.difference = in_forward_pass(*result);
  } else if (auto broken = nonfinite_gradient()) {
    verdict.difference = std::move(broken);
  } else if (gradients_differ) {
    // A small difference in a module may only stand out in the gradients.
    const auto inner = std::ranges::find_if(outputs_, &Held::differs);
    const double in_gradient = std::ranges::find_if(all, &Held::differs)->error;
    const bool is_cause =
        inner != outputs_.end() &&
        (in_gradient > allowances::unseen_by_gradients * inner->error ||
         outputs_.back().error >
             std::max(3 * median_error({outputs_.begin(), inner}), allowances::same_start));
    verdict.difference =
        is_cause ? in_forward_pass(outputs_.back()) : in_backward_pass(all, verdict.factor);
  } else if (verdict.factor != 1) {
    verdict.factor_difference = by_factor(verdict.factor);
  } else if (auto scaled = other_gain_in_backward(step_, 1)) {
    verdict.difference = std::move(scaled);
  } else if (!verdict.harmless && std::ranges::any_of(outputs_, &Held::differs)) {
    verdict.harmless = in_forward_pass(*std::ranges::find_if(outputs_, &Held::differs)).text +
                       " The model's results do not show it.";
  }
  verdict.output_allowance = outputs_.empty() ? 0 : outputs_.back().allowed;
  std::vector<double> allowed;
  allowed.reserve(all.size());
  for (const Held& one : all) allowed.push_back(one.allowed);
  std::ranges::sort(allowed);
  verdict.gradient_allowance = allowed.empty() ? 0 : allowed[allowed.size() / 2];
  verdict.has_lapses =
      !std::ranges::all_of(outputs_, &Held::is_exact) || !std::ranges::all_of(all, &Held::is_exact);
  return verdict;
}

}  // namespace

PassesVerdict judge_passes(const PairedStep& step, StartOfStep start) {
  return Passes(step, start, /*of_evaluation=*/false).verdict();
}

std::optional<RunDifference> judge_evaluation(const PairedStep& step, StartOfStep start) {
  const auto has_other_input = [](const ProbePair& pair) {
    return pair.a->is_evaluation && !are_a_rounding_apart(pair.a->sketch, pair.b->sketch);
  };
  if (!step.a.trains || step.a.has_swayed_choice || step.b.has_swayed_choice ||
      std::ranges::any_of(step.pairs(ProbeKind::input), has_other_input)) {
    return std::nullopt;
  }
  const Passes passes(step, start, /*of_evaluation=*/true);
  const Held* const result = passes.differing_result();
  if (result == nullptr || result->pair->has_same_bits()) return std::nullopt;
  return passes.in_forward_pass(*result);
}

RunDifference other_values_in(const PairedStep& step, const ProbePair& pair) {
  const std::string by = share_text(pair.distance.relative());
  if (pair.a->kind == ProbeKind::draw) {
    return step.difference_at(pair, "forward", "random",
                              "The random draws differ. They depend on the seed, on all earlier "
                              "draws, and on the tensor's size and dtype.");
  }
  const std::string model = step.names.shown(pair.name());
  const std::string what = pair.a->is_outermost ? fmt::format("argument {} of {}", pair.a->site.op,
                                                              model.empty() ? "the model" : model)
                                                : "a tensor that the loss reads";
  return step.difference_at(
      pair, "forward", "batch",
      fmt::format("The batches differ: {} is {} apart.{}", what, by, other_generators(step)));
}

}  // namespace amp_regress
