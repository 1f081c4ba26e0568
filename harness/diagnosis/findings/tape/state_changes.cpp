#include "harness/diagnosis/findings/tape/state_changes.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

// An op, and the operand whose values it adjusts.
struct Link {
  const TapeOp* op;
  const TapeOperand* base;
};

bool is_final(const TapeValue& value) { return value.outlives_tape && !value.is_overwritten; }

bool adjusts(const TapeOp& op) {
  return is_elementwise(op.role) || (op.role == Role::inner_sum && op.name != "cumsum" &&
                                     op.inputs[0].sample.size() == op.wide_sample.size());
}

bool is_state(const TapeOperand& operand, const Tape& tape, const TapeOp& last, int first) {
  const bool is_in_place = tape.values[first].maker == nowhere;
  const TapeValue& value = tape.values[operand.value];
  const TapeOp* const maker = tape.maker_of(operand);
  if (is_in_place && maker != nullptr && maker->name == "index") {
    return maker->inputs[0].value == first && last.gives_16_bits();
  }
  if (value.maker != nowhere || operand.format != last.result.format) return false;
  return is_in_place ? operand.value == first : !value.outlives_tape && !operand.requires_grad;
}

std::vector<Link> chain(Link oldest, const std::map<const TapeOp*, Link>& next,
                        const TapeOp& last) {
  std::vector<Link> links{oldest};
  while (links.back().op != &last) links.push_back(next.at(links.back().op));
  return links;
}

// The elementwise ops by which the result of `last` comes from a state, oldest first.
// It ends up in the memory of `first`. `searched` gains the earlier writes to that which it passes.
std::vector<Link> links_behind(const Tape& tape, const TapeOp& last, int first,
                               std::set<const TapeOp*>& searched) {
  std::map<const TapeOp*, Link> next{{&last, {}}};
  std::vector<const TapeOp*> open{&last};
  for (std::size_t i = 0; i < open.size(); ++i) {
    const TapeOp* const op = open[i];
    if (!adjusts(*op)) continue;
    if (!op->result.is_number() && tape.values[op->result.value].first == first)
      searched.insert(op);
    const bool is_symmetric = op->role == Role::add || op->role == Role::mul;
    for (const TapeOperand& operand : std::span(op->inputs).first(is_symmetric ? 2 : 1)) {
      if (operand.is_number() || operand.count != op->result.count) continue;
      if (is_state(operand, tape, last, first)) return chain({op, &operand}, next, last);
      const TapeOp* const maker = tape.maker_of(operand);
      if (maker != nullptr && next.try_emplace(maker, Link{op, &operand}).second) {
        open.push_back(maker);
      }
    }
  }
  return {};
}

// Dropout's randomness, or the data's, ends at the next product or sum.
std::vector<bool> values_with_fresh_noise(const Tape& tape) {
  std::vector<bool> is_noisy(tape.values.size());
  for (const TapeOp& op : tape.ops) {
    if (op.result.is_number() || op.site.phase == Phase::backward) continue;
    const auto has_noise = [&](const TapeOperand& in) {
      return !in.is_number() && is_noisy[in.value];
    };
    is_noisy[op.result.value] =
        op.role == Role::random ||
        (is_elementwise(op.role) && std::ranges::any_of(op.inputs, has_noise));
  }
  return is_noisy;
}

bool is_stored(const Tape& tape, int value, int depth = 6) {
  if (is_final(tape.values[value])) return true;
  return depth > 0 && std::ranges::any_of(tape.values[value].readers, [&](int reader) {
           const TapeOp& op = tape.ops[reader];
           return is_elementwise(op.role) && !op.result.is_number() &&
                  is_stored(tape, op.result.value, depth - 1);
         });
}

// Kahan summation subtracts the values from before a rounding and from after it, and keeps that.
using ValuePairs = std::multimap<int, int>;

ValuePairs kept_differences(const Tape& tape) {
  ValuePairs pairs;
  for (const TapeOp& op : tape.ops) {
    if (!op.subtracts() || op.result.is_number() || !is_stored(tape, op.result.value)) continue;
    const int a = tape.original_of(op.inputs[0].value);
    const int b = tape.original_of(op.inputs[1].value);
    pairs.emplace(std::min(a, b), std::max(a, b));
  }
  return pairs;
}

std::set<const TapeOp*> compensated_ops(const std::vector<Link>& links,
                                        const ValuePairs& differences) {
  std::set<const TapeOp*> ops;
  for (auto from = links.begin(); from != links.end(); ++from) {
    const auto [begin, end] = differences.equal_range(from->base->value);
    for (auto pair = begin; pair != end; ++pair) {
      const auto to = std::find_if(from, links.end(), [&](const Link& link) {
        return link.op->result.value == pair->second;
      });
      for (auto link = from; to != links.end() && link <= to; ++link) ops.insert(link->op);
    }
  }
  return ops;
}

std::optional<double> decay_of(const Link& link) {
  const TapeOp& op = *link.op;
  if (op.role == Role::add && op.inputs[0].value == op.inputs[1].value) {
    return 1 + op.number("alpha", 1);
  }
  if (op.role != Role::mul) return std::nullopt;
  const TapeOperand& factor = op.inputs[link.base == op.inputs.data() ? 1 : 0];
  return factor.count == 1 ? std::optional(factor.at(0)) : std::nullopt;
}

// Stochastic rounding adds noise that reaches half a spacing, and so carries some values across.
// Less noise is just a random update, as in MeZO. Of n such draws, the largest stays below
// 0.001^(1/n) of that only once in a thousand.
bool is_dithering(const TapeOp& op, const TapeOperand& before) {
  const int bits = limits_of(before.format).fraction_bits;
  double reach = 0;
  double count = 0;
  for (std::size_t i = 0; i < op.result.sample.size(); ++i) {
    const double change = std::abs(op.exact_at(i) - before.at(i));
    if (!std::isfinite(change) || before.at(i) == 0) continue;
    reach = std::max(reach, std::ldexp(change, bits + 1 - std::ilogb(before.at(i))));
    ++count;
  }
  return count > 0 && reach >= std::pow(1e-3, 1 / count);
}

// What the op multiplies the state by, and so its error; NaN unless that is one number.
double factor_on_state(const Link& link) {
  const TapeOp& op = *link.op;
  if (const std::optional<double> decay = decay_of(link)) return *decay;
  if (op.role == Role::div && op.inputs[1].count == 1) return 1 / op.inputs[1].at(0);
  const bool keeps = op.role == Role::copy || op.role == Role::add || op.role == Role::sub ||
                     op.role == Role::addcmul || op.role == Role::addcdiv;
  return keeps ? 1 : std::nan("");
}

// In `mean * 0.99 + x * 0.01`, or `(mean * n + x) / (n + 1)`, each rounding may move the value, and
// yet be larger than what they leave together.
StateChange net_change_of(const std::vector<Link>& links) {
  double decay = 1;
  StateChange net;
  for (const Link& link : links) {
    decay *= factor_on_state(link);
    if (link.op->role != Role::copy && link.op->gives_16_bits()) net.op = link.op;
  }
  const bool is_slow = decay > 1 - thresholds::brisk_average + 1e-6 && decay < 1;
  if (!is_slow || net.op == nullptr) return {};
  for (std::size_t i = 0; i < links.back().op->result.sample.size(); ++i) {
    double error = 0;
    for (const Link& link : links) {
      error = factor_on_state(link) * error + link.op->exact_at(i) - link.op->result.at(i);
    }
    const double before = links[0].base->at(i);
    const double after = links.back().op->result.at(i);
    const double exact = after + error;
    // Below this, the input equals the average.
    if (std::abs(exact - before) <= 0x1p-8 * (1 - decay) * std::abs(before)) continue;
    net.add(before, exact, std::abs(after - exact) < std::abs(exact - before) ? after : before);
  }
  return net;
}

// For `state[rows] = values`, the op that made the values.
const TapeOp* last_adjustment(const TapeOp& write, const Tape& tape) {
  const bool is_put = write.role == Role::move && write.name.find("index_put") != std::string::npos;
  const TapeOp* const last = is_put ? tape.maker_of(write.inputs.back()) : &write;
  return last != nullptr && last->gives_16_bits() && adjusts(*last) ? last : nullptr;
}

std::vector<StateChange> changes_along(const std::vector<Link>& links, const Tape& tape,
                                       const ValuePairs& differences,
                                       const std::vector<bool>& is_noisy, double growth) {
  std::vector<StateChange> changes;
  const std::set<const TapeOp*> compensated = compensated_ops(links, differences);
  const TapeOperand* before = links[0].base;
  for (const Link& link : links) {
    const TapeOp& op = *link.op;
    if (is_16_bit(link.base->format)) before = link.base;
    const bool is_brisk = op.role == Role::lerp && op.inputs[2].at(0) >= thresholds::brisk_average;
    if (!op.gives_16_bits() || is_brisk || compensated.contains(&op) ||
        (op.role == Role::copy && before == link.base)) {
      continue;
    }
    StateChange change{
        .op = &op,
        .growth = growth,
        .keeps_source = op.role == Role::copy && is_final(tape.values[link.base->value]),
        .decay = decay_of(link)};
    for (std::size_t i = 0; i < op.result.sample.size(); ++i) {
      change.add(before->at(i), op.exact_at(i), op.result.at(i));
    }
    if (is_noisy[op.result.value] && is_dithering(op, *before)) continue;
    if (change.wanted > 0) changes.push_back(change);
  }
  return changes;
}

}  // namespace

void StateChange::add(double before, double exact, double after) {
  // fp32 could not make a change below this either.
  const double size = std::abs(exact - before);
  if (!std::isfinite(size) || size <= 0x1p-24 * std::abs(before)) return;
  wanted += size;
  ++count;
  squares += size * size;
  error += std::pow(after - exact, 2);
  error_in_fp32 += std::pow(static_cast<float>(exact) - exact, 2);
  if (after != before) return;
  lost += size;
  if (growth == 1 || round_to(op->result.format, before + growth * (exact - before)) == before) {
    lost_for_good += size;
  }
  largest_lost = std::max(largest_lost, size);
}

Effect StateChange::effect(std::string subject, std::string_view state) const {
  return {.on = EffectOn::state,
          .error = std::sqrt(error / squares),
          .without = std::sqrt(error_in_fp32 / squares),
          .subject = std::move(subject),
          .cure = fmt::format("with the {} in fp32", state)};
}

Site StateChanges::site_of(const TapeOp& op) const {
  Site site = op.site;
  if (state->owner) {
    site.model = state->owner->model;
    site.module = state->owner->module;
  }
  return site;
}

std::vector<StateChanges> state_changes_in(const Tape& tape, double rate_growth) {
  const std::vector<bool> is_noisy = values_with_fresh_noise(tape);
  const ValuePairs differences = kept_differences(tape);
  std::vector<StateChanges> all;
  std::set<const TapeOp*> searched;
  for (const TapeOp& write : tape.ops | std::views::reverse) {
    const TapeOp* const adjustment = write.gives_16_bits() ? last_adjustment(write, tape) : nullptr;
    if (adjustment == nullptr) continue;
    const TapeOp& last = *adjustment;
    // What is written in place counts even if it is overwritten: it may have been read first.
    const TapeValue& result = tape.values[write.result.value];
    const TapeValue& first = tape.values[result.first];
    const bool is_in_place = first.maker == nowhere && first.outlives_tape;
    if (!(is_in_place || is_final(result)) || searched.contains(&last)) continue;
    const std::vector<Link> links = links_behind(tape, last, result.first, searched);
    if (links.empty()) continue;
    StateChanges state{.state = is_in_place ? &first : &tape.values[links[0].base->value]};
    state.changes = changes_along(links, tape, differences, is_noisy,
                                  state.state->is_trained ? rate_growth : 1);
    if (state.changes.size() >= 2 && !state.state->is_trained) state.net = net_change_of(links);
    // Unless it is a slow average, that is most likely the module's input.
    if (last.in_module && !state.state->owner && state.net.op == nullptr) continue;
    if (!state.changes.empty()) all.push_back(std::move(state));
  }
  return all;
}

}  // namespace amp_regress
