#include "harness/compare/compare_runs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "harness/compare/judge/allowances.h"
#include "harness/compare/judge/by_module.h"
#include "harness/compare/judge/drift.h"
#include "harness/compare/judge/origin.h"
#include "harness/compare/judge/passes.h"
#include "harness/compare/judge/resuming.h"
#include "harness/compare/judge/unpaired.h"
#include "harness/compare/judge/updates.h"
#include "harness/io/input_error.h"
#include "harness/trace/comparison.h"

namespace amp_regress {
namespace {

// A schedule that began again may give the right learning rate for a step or two.
constexpr int steps_searched_for_lost_state = 4;

bool has_ranks(const StoredRun& run) {
  const auto ranks = run.facts().environment.find("ranks");
  return ranks != run.facts().environment.end() && ranks->second != "1";
}

DiffSide side_of(const NamedRun& named, int first_step) {
  DiffSide side{.name = named.name, .first_step = first_step};
  for (int number = 0; number < named.run.step_count(); ++number) {
    const TracedStep step = named.run.step(number);
    if (!step.trains) continue;
    side.loss.push_back(step.loss);
    side.gradient_norm.push_back(step.gradient_norm);
  }
  return side;
}

// The step of A that B's first one is.
int offset_between(const StoredRun& a, const StoredRun& b) {
  if (const auto step = step_resumed_at(a, b.step(0))) return *step;
  return -step_resumed_at(b, a.step(0)).value_or(0);
}

std::optional<RunDifference> other_first_state(const PairedStep& step) {
  for (const ProbeKind kind : {ProbeKind::weight, ProbeKind::buffer}) {
    const auto differs = [](auto& x) { return !are_a_rounding_apart(x.a->sketch, x.b->sketch); };
    const auto& pairs = step.pairs(kind);
    const auto first = std::ranges::find_if(pairs, differs);
    if (first == pairs.end()) continue;
    const bool is_weight = kind == ProbeKind::weight;
    return step.difference_at(
        *first, "start", is_weight ? "weights" : "buffer",
        fmt::format("The initial {} differ: {} of {}, and first {}, by {}.",
                    is_weight ? "weights" : "buffers", std::ranges::count_if(pairs, differs),
                    pairs.size(), step.names.shown(first->name()),
                    share_text(first->distance.relative())));
  }
  return std::nullopt;
}

RunDifference first_other_bits(const PairedStep& step) {
  using enum ProbeKind;
  for (const auto& [kind, phase, what] : {std::tuple(weight, "start", "the weight"),
                                          {input, "forward", "an input of"},
                                          {output, "forward", "the output of"},
                                          {gradient, "backward", "the gradient of"},
                                          {update, "update", "the update of"}}) {
    for (const ProbePair& pair : step.pairs(kind)) {
      if (pair.has_same_bits()) continue;
      const std::string name = step.names.shown(pair.name());
      return step.difference_at(
          pair, phase, "bits",
          fmt::format("The bits first differ {}in {} {}.",
                      step.number > 0 ? fmt::format("in step {}, ", step.number) : "", what,
                      name.empty() ? "the model" : name));
    }
  }
  return {.step = step.number,
          .phase = "forward",
          .kind = "bits",
          .text = fmt::format("The bits first differ in step {}.", step.number)};
}

// A step's digest knows no names, so it stays the same when two gradients change places.
bool has_same_bits(const PairedStep& step) {
  const ProbeKind kind = step.a.trains ? ProbeKind::update : ProbeKind::gradient;
  return step.a.bits == step.b.bits &&
         std::ranges::all_of(step.pairs(kind), &ProbePair::has_same_bits);
}

class Comparison {
 public:
  Comparison(const StoredRun& a, const StoredRun& b, int offset, RunDiff& diff)
      : a_(a),
        b_(b),
        offset_(offset),
        diff_(diff),
        names_(a.step(0), b.step(0)),
        updates_(has_ranks(a) || has_ranks(b)) {}

  void run();

 private:
  bool goes_on_after(const PairedStep& step);
  std::optional<RunDifference> judge(const PairedStep& step);
  std::optional<RunDifference> judge_start(const PairedStep& step);
  std::optional<RunDifference> judge_resumption(const PairedStep& step);
  std::optional<RunDifference> judge_same_weights(const PairedStep& step, StartOfStep start);
  [[nodiscard]] StartOfStep start_of(const PairedStep& step) const;
  void note_lost_state(const RunDifference& difference);
  void note_once(const std::string& topic, std::vector<std::string>& list, std::string text);

  const StoredRun& a_;
  const StoredRun& b_;
  int offset_;
  RunDiff& diff_;
  NameMap names_;
  Drift drift_;
  Updates updates_;
  Unpaired unpaired_;
  double factor_ = 1;
  bool is_at_start_ = true;
  bool drift_has_begun_ = false;
  bool has_lost_track_ = false;
  std::set<std::string> topics_;
};

void Comparison::note_once(const std::string& topic, std::vector<std::string>& list,
                           std::string text) {
  if (topics_.insert(topic).second) list.push_back(std::move(text));
}

void Comparison::note_lost_state(const RunDifference& difference) {
  const auto name = diff_.resumed ? lost_state_behind(difference) : std::nullopt;
  if (name && std::ranges::count(diff_.resumed->not_restored, *name) == 0) {
    diff_.resumed->not_restored.push_back(*name);
  }
}

StartOfStep Comparison::start_of(const PairedStep& step) const {
  const auto& weights = step.pairs(ProbeKind::weight);
  if (diff_.verdict != Relation::identical) {
    // A skipped step, or one at the start of a warm-up, leaves the weights as they were.
    if (!step.a.trains) return StartOfStep::rounded;
    if (weights.empty() || !std::ranges::all_of(weights, &ProbePair::has_same_bits)) {
      return StartOfStep::drifted;
    }
    if (step.is_thinned() || step.a.has_carried_values || step.b.has_carried_values ||
        !std::ranges::all_of(step.pairs(ProbeKind::buffer), &ProbePair::has_same_bits)) {
      return StartOfStep::rounded;
    }
  }
  double apart = 0;
  for (const ProbeKind kind :
       {ProbeKind::weight, ProbeKind::buffer, ProbeKind::input, ProbeKind::draw}) {
    for (const ProbePair& pair : step.pairs(kind)) {
      if (are_a_rounding_apart(pair.a->sketch, pair.b->sketch)) {
        apart = std::max(apart, pair.distance.relative());
      } else if (kind == ProbeKind::weight && step.a.trains) {
        return StartOfStep::drifted;
      }
    }
  }
  if (apart > allowances::roundings_in_forward * step.rounding() + allowances::least_for_twins) {
    return step.a.trains ? StartOfStep::drifted : StartOfStep::rounded;
  }
  const bool has_other_source =
      step.a.has_rounded_source != step.b.has_rounded_source ||
      (step.a.has_rounded_source && step.a.fraction_bits != step.b.fraction_bits);
  return apart > allowances::same_start || has_other_source ? StartOfStep::rounded
                                                            : StartOfStep::same;
}

std::optional<RunDifference> Comparison::judge_resumption(const PairedStep& step) {
  const bool is_b = step.b.begins_process;
  diff_.resumed = {.is_b = is_b, .step = step.number};
  const std::vector<LostState> lost =
      lost_state(step, is_b ? a_ : b_, is_b ? step.number : step.number - offset_, is_b);
  for (const LostState& one : lost) diff_.resumed->not_restored.push_back(one.name);
  return lost.empty() ? std::nullopt : std::optional(lost[0].difference);
}

std::optional<RunDifference> Comparison::judge_same_weights(const PairedStep& step,
                                                            StartOfStep start) {
  const PassesVerdict passes = judge_passes(step, start);
  if (passes.difference) return passes.difference;
  if (auto found = other_formula(step)) return found;
  if (passes.harmless) note_once("harmless", diff_.notes, *passes.harmless);
  if (passes.factor_difference && !step.a.is_skipped && !step.b.is_skipped) {
    if (!is_divided_out(step, passes.factor)) return passes.factor_difference;
    note_once("factor", diff_.changes,
              fmt::format("a factor of {:.4g} on the gradients, which is divided out again",
                          1 / passes.factor));
  }
  factor_ = passes.factor;
  std::vector<std::string> least;
  if (passes.output_allowance > 0) {
    least.push_back(share_text(passes.output_allowance) + " in the outputs");
  }
  if (passes.gradient_allowance > 0) {
    least.push_back(share_text(passes.gradient_allowance) + " in a typical gradient");
  }
  if (least.empty()) return std::nullopt;
  note_once("allowance", diff_.notes,
            fmt::format("Rounding could have explained {}{}.{}", fmt::join(least, " and "),
                        diff_.is_of_calls ? "" : fmt::format(" of step {}", step.number),
                        start == StartOfStep::rounded ? " The runs begin it a rounding apart."
                        : passes.has_lapses           ? " A part of it has no exact twin in fp32."
                                                      : ""));
  return std::nullopt;
}

std::optional<RunDifference> Comparison::judge_start(const PairedStep& step) {
  const bool resumes = step.a.begins_process != step.b.begins_process && step.a.trains;
  std::optional<RunDifference> found;
  if (step.a.trains != step.b.trains) {
    return RunDifference{.step = step.number,
                         .phase = "start",
                         .kind = "trained",
                         .text = fmt::format("Only {} trains.", step.a.trains ? 'A' : 'B')};
  }
  if (resumes) {
    found = judge_resumption(step);
  } else if (step.a.trains) {
    found = is_at_start_ ? other_first_state(step) : updates_.judge_state(step);
    if (!found && diff_.resumed && diff_.verdict == Relation::identical) found = other_scaler(step);
  }
  return found;
}

std::optional<RunDifference> Comparison::judge(const PairedStep& step) {
  std::optional<RunDifference> found = judge_start(step);
  if (found) return found;

  const StartOfStep start = start_of(step);
  if (start != StartOfStep::drifted) found = judge_evaluation(step, start);
  if (found || has_same_bits(step)) return found;
  if (diff_.verdict != Relation::identical) found = drift_.judge_sources(step);
  if (found) {
    if (!drift_.is_swayed()) return found;
    has_lost_track_ = true;
    diff_.not_compared.push_back(fmt::format(
        "step {} and later: their batches or draws differ, after rounding had swayed a choice",
        step.number));
    return std::nullopt;
  }
  if (start == StartOfStep::drifted) {
    note_once("drift", diff_.notes,
              fmt::format("From step {} on, rounding has left the runs with other weights. There, "
                          "only other batches, draws, settings and sudden changes can be seen.",
                          step.number));
    found = drift_.judge(step);
  } else {
    found = judge_same_weights(step, start);
  }
  // A port may hold its weights in another form, so they only count where its outputs differ.
  if (found && !step.a.trains && is_at_start_) return other_first_state(step).value_or(*found);
  if (!found) found = nothing_in_common(step, diff_.is_of_calls);
  if (!found && step.a.trains) found = updates_.judge(step, factor_, start == StartOfStep::drifted);
  if (found || has_lost_track_) return found;
  drift_has_begun_ = start == StartOfStep::drifted;
  if (diff_.verdict == Relation::identical) {
    diff_.verdict = Relation::rounding;
    diff_.first_difference = first_other_bits(step);
    diff_.modules = distances_by_module(step);
  }
  return std::nullopt;
}

bool Comparison::goes_on_after(const PairedStep& step) {
  if (diff_.verdict == Relation::different) {
    if (const auto found = judge_settings(step)) note_lost_state(*found);
  } else if (const auto found = judge(step)) {
    diff_.verdict = Relation::different;
    diff_.first_difference = found;
    diff_.modules = distances_by_module(step);
    ++diff_.compared_steps;
    const bool is_named = diff_.resumed && !diff_.resumed->not_restored.empty();
    if (!is_named) note_lost_state(*found);
    if (const auto other = judge_settings(step)) note_lost_state(*other);
    if (is_at_start_) unpaired_.note(step);
  } else {
    if (has_lost_track_) return false;
    ++diff_.compared_steps;
    unpaired_.note(step);
    drift_.remember(step, drift_has_begun_);
    updates_.remember(step);
    if (const auto scales = step.fact(step_facts::loss_scale);
        scales && (*scales)[0] != (*scales)[1]) {
      note_once("scale", diff_.changes,
                fmt::format("loss scale in step {}: {:g} -> {:g}", step.number, (*scales)[0],
                            (*scales)[1]));
    }
  }
  is_at_start_ = false;
  return diff_.verdict != Relation::different ||
         (diff_.resumed && step.number < diff_.resumed->step + steps_searched_for_lost_state);
}

void Comparison::run() {
  RunState state_a;
  RunState state_b;
  for (int number = 0; number < offset_; ++number) state_a.advance_to(a_.step(number));
  for (int number = 0; number < -offset_; ++number) state_b.advance_to(b_.step(number));
  const int end = std::min(a_.step_count(), b_.step_count() + offset_);
  for (int number = std::max(0, offset_); number < end; ++number) {
    const TracedStep of_a = a_.step(number);
    const TracedStep of_b = b_.step(number - offset_);
    state_a.advance_to(of_a);
    state_b.advance_to(of_b);
    if (!goes_on_after({number, of_a, state_a, of_b, state_b, names_})) break;
  }
  std::ranges::move(unpaired_.lines(), std::back_inserter(diff_.not_compared));
  if (diff_.resumed && !diff_.resumed->not_restored.empty()) {
    diff_.first_difference->text += fmt::format(" The checkpoint did not bring back {}.",
                                                fmt::join(diff_.resumed->not_restored, ", or "));
  }
}

// A run that `--steps` has ended, or that resumed, need not end where the other does.
void judge_ends(const StoredRun& a, const StoredRun& b, int offset, bool is_golden, RunDiff& diff) {
  const int end_a = a.step_count();
  const int end_b = b.step_count() + offset;
  const int end = std::min(end_a, end_b);
  const RunFacts& shorter = (end_a < end_b ? a : b).facts();
  std::string text;
  if (a.facts().error.empty() != b.facts().error.empty()) {
    text = fmt::format("Only {} failed: {}", a.facts().error.empty() ? 'B' : 'A',
                       a.facts().error + b.facts().error);
  } else if (end_a != end_b && (is_golden || (offset == 0 && !shorter.reached_limit))) {
    text = fmt::format("A took {} steps, and B {}.", a.step_count(), b.step_count());
  }
  if (end_a != end_b) {
    diff.not_compared.push_back(fmt::format("steps {} to {}, which only {} has", end,
                                            std::max(end_a, end_b) - 1, end_a > end_b ? 'A' : 'B'));
  }
  if (text.empty() || diff.verdict == Relation::different) return;
  diff.verdict = Relation::different;
  diff.modules.clear();
  diff.first_difference = {.step = end, .phase = "start", .kind = "length", .text = text};
}

}  // namespace

RunDiff compare_runs(const NamedRun& a, const NamedRun& b, Pairing pairing) {
  const bool is_golden = pairing == Pairing::golden;
  for (const NamedRun* named : {&a, &b}) {
    if (named->run.step_count() == 0) {
      throw InputError(fmt::format("{}/{}: this run took no step", named->name, run_file_name));
    }
  }
  const int offset = is_golden ? 0 : offset_between(a.run, b.run);
  RunDiff diff{.a = side_of(a, 0),
               .b = side_of(b, offset),
               .changes = changes_between(a.run.facts().environment, b.run.facts().environment)};
  diff.is_of_calls = pairing == Pairing::calls;
  Comparison(a.run, b.run, offset, diff).run();
  judge_ends(a.run, b.run, offset, is_golden, diff);
  for (const auto& [letter, run] : {std::pair('A', &a.run), std::pair('B', &b.run)}) {
    for (const std::string& gap : run->facts().gaps) {
      diff.not_compared.push_back(fmt::format("in {}, {}", letter, gap));
    }
  }
  if (diff.verdict == Relation::different) {
    std::erase_if(diff.notes,
                  [](const std::string& note) { return note.starts_with("Rounding could"); });
  }
  return diff;
}

}  // namespace amp_regress
