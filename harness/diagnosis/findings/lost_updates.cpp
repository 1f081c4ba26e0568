// Changes to a 16-bit state that are too small to move it.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "harness/diagnosis/findings/detectors.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr Rule lost_update_rule{FindingKind::lost_updates, Cause::updates_rounded_away,
                                Persistence::beyond_the_start};

constexpr Rule repeated_loss_rule{FindingKind::lost_updates, Cause::updates_rounded_away,
                                  Persistence::more_than_once};

enum class Updated : std::uint8_t { weights, state, running_statistics };

void judge_update(const Site& site, const StateChange& change, double share, Format format,
                  Updated what, Tally& tally) {
  const Rule& rule = change.keeps_source ? repeated_loss_rule : lost_update_rule;
  if (share < thresholds::harmful_update_loss) return tally.note_sound(rule, site);
  const bool may_outgrow_it =
      change.growth > 1 &&
      share * change.lost_for_good < thresholds::harmful_update_loss * change.lost;
  if (may_outgrow_it) return;
  const std::string dtype(name_of(format));
  const std::string_view state =
      std::array{"weights", "state", "running statistics"}.at(static_cast<std::size_t>(what));
  const std::string text = fmt::format(
      "{} of the updates to {} {} were rounded away: they reach {:.2g}, which is under half the "
      "distance between neighbouring {} values",
      percent(share), dtype, state, change.largest_lost, dtype);
  Finding finding{
      .site = site, .size = share, .text = text, .effect = change.effect("the updates", state)};
  if (what == Updated::weights) {  // No other state holds the loss up.
    finding.fault = {.site = site,
                     .kind = FaultKind::update_lost,
                     .result = {.name = "result", .dtype = dtype},
                     .reference = change.largest_lost,
                     .share = share};
  }
  tally.note_damage(rule, std::move(finding));
}

// Adam's second moment outgrows its terms once its decay acts as 1, which is a finding of its own.
bool follows_from_lost_decay(const StateChanges& state, const StateChange& change) {
  const StateChange& first = state.changes.front();
  return change.op->role == Role::addcmul && first.decay && *first.decay < 1 &&
         round_to(first.op->result.format, *first.decay) == 1 && first.lost == first.wanted;
}

// An increment that is lost beside a larger decay does little harm. Another line's increments are
// no excuse: those of a zeroth-order method cancel, and the lost one is the update.
void judge_state(const StateChanges& state, Tally& tally) {
  const auto lost_share = [](const StateChange* change) { return change->lost / change->wanted; };
  const StateChange* named = nullptr;
  for (const StateChange& change : state.changes) {
    if (!change.decay && (named == nullptr || lost_share(&change) > lost_share(named))) {
      named = &change;
    }
  }
  if (named == nullptr || follows_from_lost_decay(state, *named)) return;
  double wanted = 0;
  double lost = 0;
  for (const StateChange& change : state.changes) {
    if (!change.decay && change.op->site.code.source != named->op->site.code.source) continue;
    wanted += change.wanted;
    lost += change.lost;
  }
  if (state.net.lost * wanted > lost * state.net.wanted) {
    named = &state.net;
    wanted = named->wanted;
    lost = named->lost;
  }
  judge_update(state.site_of(*named->op), *named, named->lost > 0 ? lost / wanted : 0,
               named->op->result.format,
               state.state->is_trained ? Updated::weights : Updated::state, tally);
}

// The mean size of the changes that are not 0. Most rows of an embedding get none.
double update_of_weights(const StateChanges& state) {
  double largest = 0;
  for (const StateChange& change : state.changes) {
    if (state.state->is_trained) largest = std::max(largest, change.wanted / change.count);
  }
  return largest;
}

// The inside of a fused kernel is not seen, so its step is worked out from the moments it leaves.
double fused_step_at(const TapeOp& op, std::size_t place) {
  const auto at = [&](std::string_view name) {
    const TapeOperand* const operand = op.input(name);
    return operand == nullptr ? std::nan("") : operand->at(place);
  };
  const double rate = op.number("lr", 0);
  if (op.role == Role::fused_sgd) {
    const double momentum = at("momentum_buffer_list");
    return rate * (std::isnan(momentum) ? at("grads") : momentum);
  }
  const double steps = op.number("state_steps", 1);
  const double mean = at("exp_avgs") / (1 - std::pow(op.number("beta1", 0), steps));
  const double square = at("exp_avg_sqs") / (1 - std::pow(op.number("beta2", 0), steps));
  return rate * mean / (std::sqrt(square) + op.number("eps", 0));
}

void judge_fused_step(const TapeOp& op, const ExaminedStep& step, Tally& tally) {
  if (op.number("found_inf", 0) != 0) return;
  StateChange change{.op = &op, .growth = step.rate_growth};
  for (std::size_t i = 0; i < op.result.sample.size(); ++i) {
    const double before = op.inputs[0].at(i);
    change.add(before, before - fused_step_at(op, i), op.result.at(i));
  }
  if (change.wanted == 0) return;
  const StateChanges state{.state = &step.tape.values[op.inputs[0].value]};
  judge_update(state.site_of(op), change, change.lost / change.wanted, op.result.format,
               Updated::weights, tally);
}

// A running statistic may rest near the batch's. It is stuck if it cannot close a gap that shifts
// or scales the normalised values by a tenth.
void judge_batch_norm(const TapeOp& op, Tally& tally) {
  const TapeOperand* const mean = op.input("running_mean");
  const TapeOperand* const variance = op.input("running_var");
  const TapeOperand* const batch_mean = op.input("save_mean");
  const TapeOperand* const inverse = op.input("save_invstd");
  if (mean == nullptr || variance == nullptr || batch_mean == nullptr || inverse == nullptr ||
      !is_16_bit(mean->format)) {
    return;
  }
  const double momentum = op.number("momentum", 0);
  StateChange change;
  double stuck = 0;
  const auto is_stuck = [&](double running, double batch, double harmless_gap) {
    const double exact = running + momentum * (batch - running);
    const bool rests = momentum > 0 && std::abs(batch - running) > harmless_gap &&
                       round_to(mean->format, exact) == running;
    if (rests) change.add(running, exact, running);
    return rests;
  };
  for (std::size_t i = 0; i < mean->sample.size(); ++i) {
    const double deviation = 1 / inverse->at(i);
    const double squared = deviation * deviation;
    if (is_stuck(mean->at(i), batch_mean->at(i), 0.1 * deviation) ||
        is_stuck(variance->at(i), squared, 0.2 * squared)) {
      ++stuck;
    }
  }
  judge_update(op.site, change, stuck / static_cast<double>(mean->sample.size()), mean->format,
               Updated::running_statistics, tally);
}

}  // namespace

void find_lost_updates(const ExaminedStep& step, Tally& tally) {
  double largest = 0;
  for (const StateChanges& state : step.states)
    largest = std::max(largest, update_of_weights(state));
  for (const StateChanges& state : step.states) {
    const TapeOperand& values = state.changes[0].op->result;
    const bool is_negligible = state.state->is_trained && values.count == values.last_size &&
                               update_of_weights(state) < thresholds::negligible_update * largest;
    if (!is_negligible) judge_state(state, tally);
  }
  for (const TapeOp& op : step.tape.ops) {
    const bool is_fused = op.role == Role::fused_adam || op.role == Role::fused_sgd;
    if (is_fused && op.gives_16_bits()) judge_fused_step(op, step, tally);
    if (op.role == Role::batch_norm) judge_batch_norm(op, tally);
  }
}

}  // namespace amp_regress
