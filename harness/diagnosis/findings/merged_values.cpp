// Positions, timesteps, indices and coordinates that 16 bits cannot tell apart.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "harness/diagnosis/findings/detectors.h"
#include "harness/diagnosis/findings/tape/places.h"

namespace amp_regress {
namespace {

constexpr Rule merged_rule{FindingKind::merged_values, Cause::lost_precision};
constexpr Rule label_rule{FindingKind::merged_values, Cause::lost_precision};

struct Merge {
  double share = 0;  ///< Of the distinct values, those that are distinct no more.
  double one = 0;
  double other = 0;
  double result = 0;
  bool are_whole = false;
};

Finding finding_of(const Site& site, double share, std::string text, std::string subject,
                   Reach reach) {
  return {.site = site,
          .size = share,
          .text = std::move(text),
          .effect = {.on = EffectOn::choices, .error = share, .subject = std::move(subject)},
          .reach = reach};
}

// The share of the sample that the op rounds, and the first place where it does.
std::pair<double, std::size_t> changes_by(const TapeOp& op) {
  std::vector<std::size_t> changed;
  for (std::size_t i = 0; i < op.result.sample.size(); ++i) {
    if (op.exact_at(i) != op.result.at(i)) changed.push_back(i);
  }
  if (changed.empty()) return {};
  return {static_cast<double>(changed.size()) / static_cast<double>(op.result.sample.size()),
          changed[0]};
}

// Whole numbers count something. From 2^24 on, every fp32 value is whole.
std::optional<Merge> merged_whole_numbers(const TapeOp& op) {
  std::map<double, std::set<double>> sources;
  for (std::size_t i = 0; i < op.result.sample.size(); ++i) {
    const double exact = op.exact_at(i);
    if (exact != std::floor(exact) || !(std::abs(exact) < 0x1p24)) return std::nullopt;
    sources[op.result.at(i)].insert(exact);
  }
  Merge merge{.are_whole = true};
  double distinct = 0;
  for (const auto& [result, exact] : sources) {
    distinct += static_cast<double>(exact.size());
    if (exact.size() == 1 || !std::isfinite(result)) continue;
    merge = {merge.share + static_cast<double>(exact.size() - 1), *exact.begin(), *exact.rbegin(),
             result, true};
  }
  if (distinct == 0) return std::nullopt;
  merge.share /= distinct;
  return merge;
}

// Evenly spaced values are a grid. A smooth function's values may merge, and lose nothing by it.
std::optional<Merge> merged_grid(const TapeOp& op) {
  const std::size_t length = op.result.row_length;
  if (length < run_length) return std::nullopt;
  Merge merge;
  double pairs = 0;
  for (std::size_t i = 0; i < op.result.sample.size(); ++i) {
    const std::size_t start = i - i % length;
    if ((i - start) % run_length == 0) continue;
    const double spacing = op.exact_at(start + 1) - op.exact_at(start);
    const double here = op.exact_at(i);
    const double slack = 1e-3 * std::abs(spacing) + 0x1p-22 * std::abs(here);
    if (!(std::abs(here - op.exact_at(i - 1) - spacing) <= slack)) return std::nullopt;
    if (std::abs(spacing) <= 4 * slack) continue;
    ++pairs;
    if (op.result.at(i) != op.result.at(i - 1)) continue;
    merge = {merge.share + 1, op.exact_at(i - 1), here, op.result.at(i)};
  }
  if (pairs == 0) return std::nullopt;
  merge.share /= pairs;
  return merge;
}

// A count that only divides, or a table of coefficients, is used at its own size.
bool is_used_by_size(const TapeOp& op, const Merge& merge, const Tape& tape) {
  const std::vector<int>& readers = tape.values[op.result.value].readers;
  return !readers.empty() && std::ranges::all_of(readers, [&](int place) {
    const TapeOp& reader = tape.ops[place];
    if (reader.site.phase == Phase::backward) return true;
    if (reader.role == Role::clamp && !reader.result.is_number()) {
      return is_used_by_size(reader, merge, tape);
    }
    return merge.are_whole ? reader.role == Role::div && reader.inputs[1].value == op.result.value
                           : reader.role == Role::lookup;
  });
}

// The op that tests the values for equality, or divides them with a remainder.
const TapeOp* use_as_labels(const TapeOp& op, const Tape& tape) {
  constexpr std::array<std::string_view, 7> tests{"eq",   "ne",           "isin",    "remainder",
                                                  "fmod", "floor_divide", "_unique2"};
  if (op.result.is_number()) return nullptr;
  for (const int place : tape.values[op.result.value].readers) {
    const TapeOp& reader = tape.ops[place];
    const bool is_test_for_zero =
        reader.inputs.back().is_number() && reader.number("other", 1) == 0;
    if (std::ranges::count(tests, reader.name) != 0 && !is_test_for_zero) return &reader;
    if (reader.role != Role::copy && reader.role != Role::move) continue;
    if (const TapeOp* const use = use_as_labels(reader, tape)) return use;
  }
  return nullptr;
}

// An id that changes is wrong, whether or not the batch has the one that it became.
void judge_labels(const TapeOp& op, const Tape& tape, Tally& tally) {
  const TapeOp* const use = op.inputs[0].is_integer ? use_as_labels(op, tape) : nullptr;
  if (use == nullptr) return;
  const auto [share, example] = changes_by(op);
  if (share == 0) return;
  const std::string text =
      fmt::format("{} of these integers change in {}, ahead of {}: {:.7g} becomes {:.7g}",
                  percent(share), name_of(op.result.format), op_and_line(use->site),
                  op.exact_at(example), op.result.at(example));
  tally.note_damage(label_rule, finding_of(op.site, share, text, "the ids", Reach::none));
}

// A ramp that was rounded before the step, as ALiBi's bias is with its model, has become stairs.
void judge_stored_ramp(const TapeOp& reader, const TapeOperand& operand, const Tape& tape,
                       Tally& tally) {
  const TapeValue& value = tape.values[operand.value];
  const std::size_t length = value.row_length;
  if (length < 4 * run_length || length % run_length != 0 || reader.role == Role::lookup) return;
  const std::span<const float> row = value.stored_sample.first(length);
  const double rise = row.back() - row.front();
  if (!(std::abs(rise) > 16) || std::ranges::any_of(row, is_masked)) return;
  const double slope = rise / static_cast<double>(operand.last_size - 1);
  const double slack = 0x1p-6 * std::max(std::abs(row.front()), std::abs(row.back()));
  const double stride =
      (rise - slope * (run_length - 1)) / static_cast<double>(length - run_length);
  double merged = 0;
  for (std::size_t i = 1; i < length; ++i) {
    const double on_ramp = row.front() + stride * static_cast<double>(i - i % run_length) +
                           slope * static_cast<double>(i % run_length);
    if (std::abs(row[i] - on_ramp) > slack) return;
    merged += i % run_length != 0 && row[i] == row[i - 1] ? 1 : 0;
  }
  const std::size_t pairs = length - length / run_length;
  if (merged == 0 || std::abs(row.back()) < std::abs(row.front())) return;
  if (row[0] == row[1] && row.front() == 0) return;  // These are stairs by intent.
  const double share = merged / static_cast<double>(pairs);
  const std::string text = fmt::format(
      "this op's input rises evenly to {:.5g}, but is stored in {}, where {} of its "
      "neighbours are equal",
      row.back(), name_of(operand.format), percent(share));
  // The shadow has no twin from before that rounding.
  tally.note_damage(merged_rule, finding_of(reader.site, share, text,
                                            "the steps between neighbours", Reach::part));
}

void judge_merge(const TapeOp& op, const Tape& tape, Tally& tally) {
  // Rows of whole numbers in no order are measurements, such as counts or samples of a sound.
  const bool has_rows = op.result.last_size >= 8 && op.result.count > op.result.last_size;
  std::optional<Merge> merge = merged_whole_numbers(op);
  if (!merge || has_rows) merge = merged_grid(op);
  if (!merge || is_used_by_size(op, *merge, tape)) return;
  if (merge->share == 0) return tally.note_sound(merged_rule, op.site);
  const std::string text = fmt::format(
      "{} of these {} became equal to another in {}: {:.7g} and {:.7g} are both {:.7g}",
      percent(merge->share), merge->are_whole ? "whole numbers" : "evenly spaced values",
      name_of(op.result.format), merge->one, merge->other, merge->result);
  Finding finding =
      finding_of(op.site, merge->share, text, "the steps between neighbours", reach_from(op));
  if (merge->are_whole) {
    finding.effect.error = changes_by(op).first;
    finding.effect.subject = "these numbers";
  }
  tally.note_damage(merged_rule, std::move(finding));
}

}  // namespace

void find_merged_values(const ExaminedStep& step, Tally& tally) {
  for (const TapeOp& op : step.tape.ops) {
    if (op.site.phase != Phase::forward) continue;
    const bool lists_values = op.role == Role::copy || op.role == Role::sequence ||
                              op.name == "cumsum" || is_addition(op.role) || op.role == Role::mul ||
                              op.role == Role::div;
    // Arithmetic counts where it shifts or scales by a number, as in `positions + offset`.
    const bool mixes = is_elementwise(op.role) && op.role != Role::copy && op.inputs[1].count > 1;
    if (lists_values && !mixes && op.matters && op.rounds()) judge_merge(op, step.tape, tally);
    if (op.role == Role::copy && op.matters && op.rounds()) judge_labels(op, step.tape, tally);
    for (const TapeOperand& input : op.inputs) {
      if (op.matters && is_16_bit(input.format)) judge_stored_ramp(op, input, step.tape, tally);
    }
  }
}

}  // namespace amp_regress
