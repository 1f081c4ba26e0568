#include "harness/compare/judge/resuming.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "harness/compare/judge/allowances.h"
#include "harness/compare/judge/passes.h"

namespace amp_regress {
namespace {

constexpr std::string_view the_scaler = "the scaler";
constexpr std::string_view the_schedule = "the schedule";
constexpr std::string_view the_generators = "the random generators";
constexpr std::string_view the_place_in_data = "the place in the data";

std::uint64_t bits_of_all(const TracedStep& step, ProbeKind kind) {
  std::uint64_t bits = 0;
  for (const Probe& probe : step.probes) {
    if (probe.kind == kind && !probe.is_evaluation) bits += probe.sketch.bits;
  }
  return bits;
}

bool has_other_fact(const PairedStep& step, std::string_view name) {
  const auto both = step.fact(name);
  return both && (*both)[0] != (*both)[1];
}

RunDifference at_start(const PairedStep& step, std::string kind, std::string text) {
  return {.step = step.number, .phase = "start", .kind = std::move(kind), .text = std::move(text)};
}

// A run that resumed from the other's own checkpoint has to get the very same values back.
std::optional<RunDifference> other_optimizer_state(const PairedStep& step, double allowed) {
  constexpr ProbeKind kind = ProbeKind::optimizer_state;
  const auto has_any = [](const TracedStep& run) {
    return std::ranges::any_of(run.probes, [](const Probe& probe) {
      return probe.kind == kind && probe.sketch.squares > 0;
    });
  };
  if (has_any(step.a) != has_any(step.b)) {
    return at_start(
        step, "optimizer_state",
        fmt::format("The optimiser state is empty in {}.", has_any(step.a) ? 'B' : 'A'));
  }
  for (const ProbePair& pair : step.pairs(kind)) {
    if (pair.has_same_bits() || pair.distance.relative() <= allowed) continue;
    return at_start(step, "optimizer_state",
                    fmt::format("The optimiser state {} differs by {}.", pair.name(),
                                share_text(pair.distance.relative())));
  }
  return std::nullopt;
}

const ProbePair* first_other(const PairedStep& step, ProbeKind kind) {
  const auto found = std::ranges::find_if(step.pairs(kind), [](const ProbePair& pair) {
    return !pair.a->is_evaluation && !are_a_rounding_apart(pair.a->sketch, pair.b->sketch);
  });
  return found == step.pairs(kind).end() ? nullptr : &*found;
}

// Whether a generator that the run draws from in every step is in another state. A DataLoader draws
// from PyTorch's once in each epoch, which does no harm.
bool has_other_generator(const PairedStep& step, const StoredRun& whole, int number) {
  std::vector<TracedStep> around;
  for (int at = std::max(0, number - 2); at <= number + 1 && at < whole.step_count(); ++at) {
    around.push_back(whole.step(at));
  }
  return std::ranges::any_of(step.a.facts, [&](const auto& fact) {
    const auto rests = [&](const TracedStep& one, const TracedStep& next) {
      return one.facts.contains(fact.first) && next.facts.contains(fact.first) &&
             one.facts.at(fact.first) == next.facts.at(fact.first);
    };
    return fact.first.ends_with(step_facts::generator) && has_other_fact(step, fact.first) &&
           std::ranges::adjacent_find(around, rests) == around.end();
  });
}

std::optional<int> step_with_batch(const StoredRun& whole, const Probe& input) {
  for (int number = 0; number < whole.step_count(); ++number) {
    const auto is_it = [&](const Probe& probe) {
      return probe.kind == ProbeKind::input && probe.sketch.bits == input.sketch.bits;
    };
    if (std::ranges::any_of(whole.step(number).probes, is_it)) return number;
  }
  return std::nullopt;
}

std::vector<ProbePair> trained_weights(const PairedStep& step) {
  std::vector<ProbePair> trained;
  for (const ProbePair& update : step.pairs(ProbeKind::update)) {
    if (const auto* weight = step.find(ProbeKind::weight, update.name()))
      trained.push_back(*weight);
  }
  return trained;
}

}  // namespace

std::optional<RunDifference> other_scaler(const PairedStep& step) {
  for (const auto& [fact, words] :
       {std::pair(step_facts::loss_scale, "The loss scale"),
        std::pair(step_facts::growth_tracker, "The count of steps since the loss scale changed")}) {
    if (!has_other_fact(step, fact)) continue;
    const auto [a, b] = *step.fact(fact);
    return at_start(step, "loss_scale",
                    fmt::format("{} is {:g} in A, and {:g} in B.", words, a, b));
  }
  return std::nullopt;
}

std::optional<int> step_resumed_at(const StoredRun& whole, const TracedStep& first) {
  if (!first.trains) return std::nullopt;
  const NameMap names(whole.step(0), first);
  RunState own;
  own.advance_to(first);
  RunState state;
  std::optional<int> best;
  std::tuple<double, bool, bool, bool> nearest;
  for (int number = 0; number < whole.step_count(); ++number) {
    const TracedStep step = whole.step(number);
    state.advance_to(step);
    const PairedStep paired(number, step, state, first, own, names);
    std::vector<ProbePair> trained;
    double update_squares = 0;
    for (const Probe& probe : step.probes) {
      const ProbePair* const weight = probe.kind == ProbeKind::update
                                          ? paired.find(ProbeKind::weight, probe.site.name)
                                          : nullptr;
      if (weight == nullptr) continue;
      trained.push_back(*weight);
      update_squares += probe.sketch.squares;
    }
    if (trained.empty()) continue;
    const bool is_same = std::ranges::all_of(trained, &ProbePair::has_same_bits);
    const bool is_fresh = number == 0 && std::ranges::all_of(trained, [](const ProbePair& pair) {
                            return are_a_rounding_apart(pair.a->sketch, pair.b->sketch);
                          });
    const double apart = is_same ? 0 : distance_over(trained).apart;
    if (!is_fresh && apart > allowances::resumed_within * std::sqrt(update_squares)) continue;
    const auto is_other = [&](ProbeKind kind) {
      return bits_of_all(step, kind) != bits_of_all(first, kind);
    };
    const std::tuple distance(apart, is_other(ProbeKind::optimizer_state),
                              first_other(paired, ProbeKind::input) != nullptr,
                              number > 0 && has_other_fact(paired, step_facts::loss_scale));
    if (!best || distance < nearest) std::tie(best, nearest) = std::pair(number, distance);
    if (nearest == decltype(nearest){}) break;
  }
  return best;
}

std::vector<LostState> lost_state(const PairedStep& step, const StoredRun& whole, int number,
                                  bool is_b_resumed) {
  std::vector<LostState> lost;
  const auto add = [&](std::string_view name, std::optional<RunDifference> difference) {
    if (difference) lost.push_back({std::string(name), std::move(*difference)});
  };
  const bool is_own_checkpoint =
      std::ranges::all_of(trained_weights(step), &ProbePair::has_same_bits);
  for (const ProbeKind kind : {ProbeKind::weight, ProbeKind::buffer}) {
    const ProbePair* const pair = is_own_checkpoint ? first_other(step, kind) : nullptr;
    if (pair == nullptr) continue;
    const bool is_weight = kind == ProbeKind::weight;
    add(is_weight ? "the weights that are not trained" : "the buffers",
        step.difference_at(*pair, "start", is_weight ? "weights" : "buffer",
                           fmt::format("{} differs by {}.", step.names.shown(pair->name()),
                                       share_text(pair->distance.relative()))));
  }
  add(the_scaler, other_scaler(step));
  add("the optimiser state",
      other_optimizer_state(step, is_own_checkpoint ? allowances::same_setting : 0.5));

  const ProbePair* const draw = first_other(step, ProbeKind::draw);
  const ProbePair* const input = first_other(step, ProbeKind::input);
  const bool is_by_generator = input != nullptr && has_other_generator(step, whole, number);
  if (draw != nullptr || is_by_generator) {
    add(the_generators, other_values_in(step, is_by_generator ? *input : *draw));
  }
  if (input != nullptr) {
    RunDifference found = other_values_in(step, *input);
    const auto seen_at = step_with_batch(whole, is_b_resumed ? *input->b : *input->a);
    if (seen_at) found.text += fmt::format(" It is the other run's batch of step {}.", *seen_at);
    if (seen_at || !is_by_generator) add(the_place_in_data, found);
  }
  return lost;
}

std::optional<std::string> lost_state_behind(const RunDifference& difference) {
  const std::map<std::string, std::string_view> names{{"learning_rate", the_schedule},
                                                      {"loss_scale", the_scaler},
                                                      {"random", the_generators},
                                                      {"batch", the_place_in_data}};
  const auto found = names.find(difference.kind);
  return found == names.end() ? std::nullopt : std::optional(std::string(found->second));
}

}  // namespace amp_regress
