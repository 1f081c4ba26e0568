// An eps, a bound or a decay that 16 bits turn into 0 or 1, so that it does nothing.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "harness/diagnosis/findings/detectors.h"

namespace amp_regress {
namespace {

constexpr Rule idle_constant_rule{FindingKind::lost_constants, Cause::constant_rounded_away};
// Data can round to 1 too, but not in every step.
constexpr Rule cast_constant_rule{FindingKind::lost_constants, Cause::constant_rounded_away,
                                  Persistence::always};
constexpr Rule idle_factor_rule{FindingKind::lost_constants, Cause::constant_rounded_away,
                                Persistence::always, /*needs_most_calls=*/true};

bool collapses(double constant, Format format) {
  const double rounded = std::abs(round_to(format, constant));
  return (rounded == 0 || rounded == 1) && rounded != std::abs(constant);
}

// What that costs is for the shadow to find.
Finding idle_constant(const TapeOp& op, double size, std::string text) {
  return {.site = op.site,
          .size = size,
          .text = std::move(text),
          .effect = {.on = EffectOn::outputs,
                     .error = 1,
                     .is_estimate = true,
                     .subject = "the changes that it should make"},
          .reach = reach_from(op)};
}

void judge_decay(const StateChanges& state, const StateChange& change, Tally& tally) {
  if (!change.decay || !(*change.decay < 1)) return;
  const Site site = state.site_of(*change.op);
  const double share = change.lost / change.wanted;
  if (share < 0.9) return tally.note_sound(idle_constant_rule, site);
  const std::string_view what = state.state->is_trained ? "weights" : "state";
  const std::string text =
      fmt::format("a decay of {:.8g} acts as 1: {} of it was rounded away in {} {}{}",
                  *change.decay, percent(share), name_of(change.op->result.format), what,
                  site.module.empty() ? "" : " of " + site.module);
  // A larger decay is missed more.
  const double size = share * (1 - 1e-3 * *change.decay);
  const Effect effect = change.effect("the decay's changes", what);
  tally.note_damage(idle_constant_rule,
                    {.site = site, .size = size, .text = text, .effect = effect});
}

// It only counts once a value arrives that the constant was there for.
void judge_guard(const TapeOp& op, const TapeOperand& constant, Tally& tally) {
  if (constant.count != 1 || !collapses(constant.at(0), op.result.format)) return;
  const float rounded = round_to(op.result.format, constant.at(0));
  const auto hits = std::ranges::count(op.result.sample, rounded);
  if (hits == 0 || (op.role == Role::add && rounded != 0)) return;
  const double share = static_cast<double>(hits) / static_cast<double>(op.result.sample.size());
  const std::string text = fmt::format("the {} {:.8g} is {:g} in {}, and so are {} of the results",
                                       op.role == Role::clamp ? "bound" : "eps", constant.at(0),
                                       rounded, name_of(op.result.format), percent(share));
  tally.note_damage(idle_constant_rule, idle_constant(op, share, text));
}

// A discount, or label smoothing. The factor is exact, but each product rounds back.
void judge_factor(const TapeOp& op, Tally& tally) {
  if (!op.inputs[1].is_number() || root_mean_square(op.result.sample) == 0) return;
  const double factor = op.inputs[1].number;
  const bool is_idle = factor > 0.5 && factor < 1 && collapses(factor, op.result.format);
  if (!is_idle) {
    return tally.note_sound(idle_factor_rule, op.site);
  }
  const std::string text = fmt::format("a factor of {:.8g} acts as 1 in {}, and changes no value",
                                       factor, name_of(op.result.format));
  tally.note_damage(idle_factor_rule, idle_constant(op, factor / 2, text));
}

// A batch seldom draws the first timesteps of a noise schedule, so the table itself is looked at.
void judge_schedule(const TapeOp& complement, const Tape& tape, Tally& tally) {
  const TapeOp* const use = singular_use_of(complement, tape).op;
  if (use == nullptr || !complement.inputs[1].is_number() || complement.inputs[1].number != 1) {
    return;
  }
  const TapeOp* lookup = nullptr;
  const TapeOp* origin = nullptr;  // The earliest to give 16 bits.
  for (const TapeOp* op = tape.maker_of(complement.inputs[0]);
       op != nullptr &&
       (op->role == Role::copy || op->role == Role::move || op->role == Role::lookup);
       op = tape.maker_of(op->inputs[0])) {
    if (op->role == Role::lookup && lookup == nullptr) lookup = op;
    if (op->gives_16_bits()) origin = op;
  }
  if (lookup == nullptr || origin == nullptr) return;
  const auto is_one = [&](float value) { return round_to(origin->result.format, value) == 1; };
  // The first may be meant to be 1.
  if (std::ranges::count_if(lookup->inputs[0].sample, is_one) < 2) return;
  const std::string text = fmt::format(
      "the first entries of a schedule are 1 in {}: for those steps, {} is exactly 0, and {} gets "
      "nothing to work on",
      name_of(origin->result.format), op_and_line(complement.site), op_in_words(use->site));
  const Effect effect{.on = EffectOn::outputs,
                      .error = 1,
                      .is_estimate = true,
                      .subject = "in those steps, its results"};
  tally.note_damage(
      idle_constant_rule,
      {.site = origin->site, .size = 1, .text = text, .effect = effect, .reach = Reach::part});
}

// It multiplies again and again, so its distance from 1 is what counts.
bool is_used_as_decay(const TapeValue& value, const Tape& tape) {
  int products = 0;
  for (const int place : value.readers) {
    const TapeOp& reader = tape.ops[place];
    if (reader.name == "cumprod" ||
        (reader.role == Role::copy && is_used_as_decay(tape.values[reader.result.value], tape))) {
      return true;
    }
    products += reader.role == Role::mul && reader.site.phase == Phase::forward ? 1 : 0;
  }
  return products >= 16;
}

// Made of numbers and buffers alone. Sines and cosines are near 1 without being decays.
std::vector<bool> constants_in(const Tape& tape) {
  std::vector<bool> is_constant(tape.values.size(), true);
  for (const TapeOp& op : tape.ops) {
    if (op.result.is_number()) continue;
    const auto is_fixed = [&](const TapeOperand& input) {
      return input.is_number() || (is_constant[input.value] && !input.requires_grad);
    };
    is_constant[op.result.value] = op.role != Role::product && op.role != Role::periodic &&
                                   op.role != Role::random && op.role != Role::lookup &&
                                   op.site.phase != Phase::backward &&
                                   std::ranges::all_of(op.inputs, is_fixed);
  }
  return is_constant;
}

void judge_constant(const TapeOp& op, double harmful_share, Tally& tally) {
  const TapeOperand& source = op.inputs[0];
  const std::size_t count = op.role == Role::fill ? 1 : op.result.sample.size();
  double lost = 0;
  double example = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const double value = op.role == Role::fill ? source.number : op.exact_at(i);
    // Decays lie just below 1. An eps comes alone.
    const bool is_candidate = (value > 0.5 && value < 1) || (count == 1 && value > 0);
    if (!is_candidate) return tally.note_sound(cast_constant_rule, op.site);
    if (!collapses(value, op.result.format) || value > 1) continue;
    ++lost;
    example = value;
  }
  const double share = count == 0 ? 0 : lost / static_cast<double>(count);
  if (share < harmful_share) return tally.note_sound(cast_constant_rule, op.site);
  std::string text = fmt::format("the constant {:.8g} is {:g} in {}", example,
                                 round_to(op.result.format, example), name_of(op.result.format));
  if (count > 1) text += fmt::format(", like {} of those beside it", percent(share));
  tally.note_damage(cast_constant_rule, idle_constant(op, share, text));
}

void judge_16_bit_op(const TapeOp& op, const std::vector<bool>& is_constant,
                     const ExaminedStep& step, Tally& tally) {
  if (op.role == Role::add) judge_guard(op, op.inputs[1], tally);
  if (op.role == Role::clamp) {
    for (const TapeOperand& bound : std::span(op.inputs).subspan(1)) judge_guard(op, bound, tally);
  }
  const bool rounds = (is_elementwise(op.role) && op.rounds()) ||
                      (op.role == Role::fill && op.inputs[0].is_number());
  const TapeValue& result = step.tape.values[op.result.value];
  if (!rounds || result.readers.empty() || step.tape.values[result.first].maker == nowhere) {
    return;
  }
  const bool is_decay = is_used_as_decay(result, step.tape);
  if (is_constant[op.result.value] || is_decay) {
    judge_constant(op, is_constant[op.result.value] && is_decay ? 0.02 : 0.1, tally);
  }
}

}  // namespace

void find_lost_constants(const ExaminedStep& step, Tally& tally) {
  for (const StateChanges& state : step.states) {
    for (const StateChange& change : state.changes) judge_decay(state, change, tally);
  }
  const std::vector<bool> is_constant = constants_in(step.tape);
  for (const TapeOp& op : step.tape.ops) {
    const bool is_used = op.site.phase == Phase::forward && op.matters;
    if (is_used && op.role == Role::rsub) judge_schedule(op, step.tape, tally);
    if (is_used && op.role == Role::mul && op.gives_16_bits()) judge_factor(op, tally);
    if (!op.gives_16_bits() || op.site.phase == Phase::backward || op.inputs.empty()) continue;
    judge_16_bit_op(op, is_constant, step, tally);
  }
}

}  // namespace amp_regress
