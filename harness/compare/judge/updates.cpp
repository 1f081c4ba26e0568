#include "harness/compare/judge/updates.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "harness/compare/judge/allowances.h"

namespace amp_regress {
namespace {

// These settings mean the same in every optimiser. A change in any other shows in the update.
constexpr std::pair<std::string_view, std::string_view> known_settings[]{
    {"lr", "learning rate"},
    {"weight_decay", "weight decay"},
    {"beta1", "first beta"},
    {"beta2", "second beta"},
    {"eps", "epsilon"},
    {"momentum", "momentum"},
    {"dampening", "dampening"},
    {"nesterov", "setting nesterov"},
    {"amsgrad", "setting amsgrad"},
    {"alpha", "alpha"},
    {"maximize", "setting maximize"},
    {"centered", "setting centered"},
    {"decoupled_weight_decay", "setting decoupled_weight_decay"}};

// They are stored as "lr=0.003, weight_decay=0.1".
std::optional<double> setting_of(const Probe& update, std::string_view name) {
  const std::string all = fmt::format(", {}", update.site.arguments);
  const std::string key = fmt::format(", {}=", name);
  const std::size_t start = all.find(key);
  if (start == std::string::npos) return std::nullopt;
  return std::strtod(&all[start + key.size()], nullptr);
}

std::optional<RunDifference> other_setting(const PairedStep& step, const ProbePair& pair) {
  if (pair.a->site.arguments == pair.b->site.arguments) return std::nullopt;
  for (const auto& [key, words] : known_settings) {
    const auto a = setting_of(*pair.a, key);
    const auto b = setting_of(*pair.b, key);
    if (!a || !b || std::abs(*a - *b) <= allowances::same_setting * std::abs(*a)) continue;
    if (key == "decoupled_weight_decay" && setting_of(*pair.a, "weight_decay") == 0) continue;
    const auto alike = std::ranges::count_if(step.pairs(ProbeKind::update), [&](auto& other) {
      return setting_of(*other.a, key) == a && setting_of(*other.b, key) == b;
    });
    const bool is_for_all = alike == std::ssize(step.pairs(ProbeKind::update));
    std::string whose = is_for_all ? "" : " of " + step.names.shown(pair.name());
    if (!is_for_all && alike > 1) whose += fmt::format(" and {} more", alike - 1);
    RunDifference found = step.difference_at(
        pair, "update", key == "lr" ? "learning_rate" : "optimizer",
        fmt::format("The {}{} is {:.6g} in A, and {:.6g} in B.", words, whose, *a, *b));
    found.a.arguments = fmt::format("{}={:.6g}", key, *a);
    found.b.arguments = fmt::format("{}={:.6g}", key, *b);
    if (is_for_all) found.a.module = found.b.module = "";
    return found;
  }
  return std::nullopt;
}

double norm_over(const std::vector<ProbePair>& pairs, const Probe* ProbePair::* side) {
  double squares = 0;
  for (const ProbePair& pair : pairs) squares += std::pow((pair.*side)->sketch.norm_of_sums(), 2);
  return std::sqrt(squares);
}

double ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

RunDifference in_update(const PairedStep& step, const ProbePair& pair, std::string kind,
                        std::string text, double allowed) {
  RunDifference found = step.difference_at(pair, "update", std::move(kind), std::move(text));
  if (const ProbePair* const update = step.find(ProbeKind::update, pair.name())) {
    found.a = step.place_of(*update->a);
    found.b = step.place_of(*update->b);
  }
  found.a.arguments = found.b.arguments = "";
  found.allowed = allowed;
  return found;
}

// Where gradients cannot be paired, as with a fused layer and its parts, their total still can.
std::optional<RunDifference> other_total(const PairedStep& step, double allowed) {
  const auto total_in = [](const TracedStep& run) {
    std::pair<std::int64_t, double> total;
    for (const Probe& probe : run.probes) {
      if (probe.kind != ProbeKind::applied_gradient || probe.sketch.squares == 0) continue;
      total = {total.first + probe.sketch.count, total.second + probe.sketch.squares};
    }
    return total;
  };
  const auto [count_a, squares_a] = total_in(step.a);
  const auto [count_b, squares_b] = total_in(step.b);
  const double error =
      1 - std::sqrt(ratio(std::min(squares_a, squares_b), std::max(squares_a, squares_b)));
  if (count_a == 0 || count_b == 0 || error <= allowed) return std::nullopt;
  return RunDifference{.step = step.number,
                       .phase = "backward",
                       .kind = "gradient",
                       .text = fmt::format("The gradients' norm is {:.4g} in A, and {:.4g} in B.",
                                           std::sqrt(squares_a), std::sqrt(squares_b)),
                       .error = error,
                       .allowed = allowed};
}

std::optional<RunDifference> trained_by_one(const PairedStep& step) {
  for (const bool in_a : {true, false}) {
    constexpr ProbeKind kind = ProbeKind::applied_gradient;
    for (const Probe* probe : in_a ? step.only_in_a(kind) : step.only_in_b(kind)) {
      const auto name = in_a ? probe->site.name : step.names.as_in_a(probe->site.name);
      // An expert may get no token in one run, after a choice that rounding has swayed.
      if (step.is_thinned() || probe->sketch.squares == 0 ||
          step.a.choice_error + step.b.choice_error > 0 ||
          step.find(ProbeKind::weight, name) == nullptr) {
        continue;
      }
      const bool has_gradient = step.find(ProbeKind::gradient, name) != nullptr;
      return RunDifference{
          .step = step.number,
          .phase = has_gradient ? "update" : "backward",
          .kind = "trained",
          .text = fmt::format("Only {}{} {}.", in_a ? 'A' : 'B',
                              has_gradient ? "'s optimiser updates" : " has a gradient for",
                              step.names.shown(name)),
          .a = step.place_of(*probe),
          .b = step.place_of(*probe)};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<RunDifference> judge_settings(const PairedStep& step) {
  for (const ProbePair& pair : step.pairs(ProbeKind::update)) {
    if (pair.has_same_bits()) continue;
    if (auto found = other_setting(step, pair)) return found;
  }
  return std::nullopt;
}

bool is_divided_out(const PairedStep& step, double factor) {
  const auto& applied = step.pairs(ProbeKind::applied_gradient);
  const double off = std::abs(factor - 1) / std::max(1.0, std::abs(factor));
  const auto norms = step.fact(step_facts::norm_before_clipping);
  const double in_norms = norms ? std::abs(1 - ratio((*norms)[0], (*norms)[1])) : 0;
  return !applied.empty() &&
         std::max(std::abs(common_factor(applied) - 1), in_norms) < off / allowances::clear_factor;
}

std::optional<RunDifference> Updates::judge_applied(const PairedStep& step, double factor,
                                                    bool has_drifted) {
  const auto& raw = step.pairs(ProbeKind::gradient);
  const auto& applied = step.pairs(ProbeKind::applied_gradient);
  double squares = 0;
  for (const ProbePair& pair : raw) {
    const double noise = distance_between(pair.a->sketch, pair.b->sketch, false, factor)->apart +
                         pair.a->sketch.gap() + std::abs(factor) * pair.b->sketch.gap();
    double& largest = parameters_[pair.name()].noise;
    if (!pair.has_same_bits()) largest = std::max(largest, noise);
    squares += largest * largest;
  }
  const double raw_norm = norm_over(raw, &ProbePair::a);
  // FSDP's gradients are only seen as the optimiser finds them.
  const double usual = !raw.empty() ? ratio(std::sqrt(squares), raw_norm)
                       : has_drifted
                           ? 1
                           : forward_noise_ + step.rounding() + step.a.mask_error +
                                 step.b.mask_error + allowances::least_for_gradients_without_twins;
  const double least = (has_ranks_ ? allowances::least_between_ranks : 0) +
                       allowances::least_for_gradients + allowances::update_gain * usual;
  if (!step.is_thinned() && !step.only_in_a(ProbeKind::applied_gradient).empty()) {
    if (auto found = other_total(step, has_drifted ? 1 : least + step.rounding())) return found;
  }
  const double common = common_factor(applied);
  const double off = std::abs(common - 1) / std::max(1.0, std::abs(common));
  // Noise turns a gradient far more than it stretches it.
  if (off > least / 2 &&
      off > allowances::clear_factor * distance_over(applied, common).relative()) {
    RunDifference found = in_update(
        step, applied[0], "gradient_factor",
        fmt::format("B's optimiser gets A's gradients times a constant factor of {:.4g}. Look at "
                    "clipping, unscaling, and the mean over ranks or micro-batches.",
                    1 / common),
        least / 2);
    found.a.module = found.b.module = "";
    return found;
  }
  const double clipping = ratio(norm_over(applied, &ProbePair::a), raw_norm);
  const double whole = distance_over(applied).size;
  for (const ProbePair& pair : applied) {
    const ProbePair* const before = step.find(ProbeKind::gradient, pair.name());
    const double gain = std::max(
        clipping, before == nullptr ? 0 : ratio(pair.a->sketch.size(), before->a->sketch.size()));
    const double noise = before == nullptr ? usual * whole : gain * parameters_[pair.name()].noise;
    const double allowed = least + ratio(allowances::update_gain * noise, pair.distance.size) +
                           (before != nullptr && before->has_same_bits() && !has_ranks_
                                ? 0
                                : allowances::roundings_in_forward * pair.rounding());
    if (pair.distance.relative() <= allowed) continue;
    return in_update(step, pair, "applied_gradient",
                     fmt::format("The optimiser gets a gradient for {} that differs by {}, and "
                                 "rounding explains up to {}. Look at zero_grad, clipping, and the "
                                 "reduction over ranks.",
                                 step.names.shown(pair.name()),
                                 share_text(pair.distance.relative()), share_text(allowed)),
                     allowed);
  }
  return std::nullopt;
}

// Adam gives the smallest gradients the same step as the largest, so noise flips a part of the
// update. That changes neither how far it goes down the gradient, nor how it shrinks the weight.
std::optional<RunDifference> Updates::judge_steps(const PairedStep& step) {
  const double usual = distance_over(step.pairs(ProbeKind::applied_gradient)).relative();
  const double state_rounding =
      std::ranges::max(step.fact(step_facts::state_rounding).value_or(std::array{0.0, 0.0}));
  for (const ProbePair& pair : step.pairs(ProbeKind::update)) {
    const ProbePair* const applied = step.find(ProbeKind::applied_gradient, pair.name());
    const ProbePair* const weight = step.find(ProbeKind::weight, pair.name());
    if (applied == nullptr || weight == nullptr) continue;
    double& noise = parameters_[pair.name()].applied_noise;
    if (!applied->has_same_bits()) {
      noise = std::max({noise, applied->distance.relative(), usual, allowances::same_start});
    }
    const double size = pair.distance.size;
    double allowed =
        (allowances::least_for_updates + allowances::update_gain * (noise + state_rounding)) *
            size +
        allowances::roundings_in_forward * pair.rounding() * weight->distance.size +
        weight->distance.apart / allowances::growth;
    double apart = pair.distance.apart;
    if (noise > 0) {
      apart = std::max(std::abs(pair.a->along_gradient - pair.b->along_gradient),
                       std::abs(pair.a->along_weight - pair.b->along_weight) -
                           allowances::update_gain * weight->distance.relative() * size);
      apart = std::min(apart, allowances::update_gain * pair.distance.apart);
      allowed += allowances::growth * pair.distance.apart /
                 std::sqrt(static_cast<double>(pair.a->sketch.count));
    }
    if (apart <= allowed) continue;
    return in_update(
        step, pair, "update",
        fmt::format(
            "The update of {} differs by {}, and its gradient's rounding explains up to {}. "
            "Its norm is {:.4g} in A, and {:.4g} in B.",
            step.names.shown(pair.name()), share_text(pair.distance.relative()),
            share_text(ratio(allowed, size)), pair.a->sketch.size(), pair.b->sketch.size()),
        ratio(allowed, size));
  }
  return std::nullopt;
}

std::optional<RunDifference> Updates::judge(const PairedStep& step, double factor,
                                            bool has_drifted) {
  if (step.a.is_skipped != step.b.is_skipped) {
    const TracedStep& skipper = step.a.is_skipped ? step.a : step.b;
    const auto scale = skipper.facts.find(step_facts::loss_scale);
    return RunDifference{
        .step = step.number,
        .phase = "update",
        .kind = "skipped",
        .text = fmt::format("Only {} skips this step, whose gradients overflow at a loss scale of "
                            "{:g}. With a lower first scale, the runs can be compared further.",
                            step.a.is_skipped ? 'A' : 'B',
                            scale == skipper.facts.end() ? 1 : scale->second)};
  }
  if (step.a.is_skipped) return std::nullopt;
  remember_outputs(step);
  auto found = trained_by_one(step);
  if (!found) found = judge_applied(step, factor, has_drifted);
  if (!found) found = judge_settings(step);
  return found ? found : judge_steps(step);
}

void Updates::remember_outputs(const PairedStep& step) {
  if (step.a.bits == step.b.bits) return;
  if (step.pairs(ProbeKind::output).empty() || step.is_thinned()) forward_noise_ = 1;
  for (const ProbePair& pair : step.pairs(ProbeKind::output)) {
    if (pair.has_same_bits()) continue;
    forward_noise_ =
        std::max(forward_noise_, ratio(pair.distance.apart + pair.gap(), pair.distance.size));
  }
}

std::optional<RunDifference> Updates::judge_state(const PairedStep& step) const {
  for (const ProbeKind kind : {ProbeKind::weight, ProbeKind::buffer}) {
    for (const ProbePair& pair : step.pairs(kind)) {
      if (are_a_rounding_apart(pair.a->sketch, pair.b->sketch)) continue;
      const auto known = parameters_.find(pair.name());
      const bool is_trained = known != parameters_.end() && known->second.next_distance;
      // A running mean may be near 0, so its noise is taken from values of size 1.
      const double of_ones = std::sqrt(static_cast<double>(pair.a->sketch.count));
      const double allowed =
          is_trained ? allowances::update_gain * *known->second.next_distance
                     : allowances::growth * forward_noise_ * std::max(pair.distance.size, of_ones);
      if (pair.distance.apart <= allowed) continue;
      RunDifference found = step.difference_at(
          pair, "start", kind == ProbeKind::weight ? "weights" : "buffer",
          fmt::format("{} differs by {} as this step begins. No optimiser did that.",
                      step.names.shown(pair.name()), share_text(pair.distance.relative())));
      found.allowed = ratio(allowed, pair.distance.size);
      return found;
    }
  }
  return std::nullopt;
}

void Updates::remember(const PairedStep& step) {
  remember_outputs(step);
  for (auto& [name, parameter] : parameters_) parameter.next_distance.reset();
  for (const ProbePair& update : step.pairs(ProbeKind::update)) {
    const ProbePair* const weight = step.find(ProbeKind::weight, update.name());
    if (weight == nullptr) continue;
    parameters_[update.name()].next_distance = weight->distance.apart + update.distance.apart;
  }
}

}  // namespace amp_regress
