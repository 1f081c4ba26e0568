// Positions, timesteps, indices and coordinates that 16 bits cannot tell apart.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "harness/diagnosis/findings/detectors.h"
#include "harness/diagnosis/findings/tape/places.h"

namespace amp_regress {
namespace {

constexpr Rule merged_rule{FindingKind::merged_values, Cause::lost_precision};

struct Merge {
  double share = 0;  ///< Of the distinct values, those that are distinct no more.
  double one = 0;
  double other = 0;
  double result = 0;
  bool are_whole = false;
};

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
  tally.note_damage(merged_rule, {.site = op.site,
                                  .size = merge->share,
                                  .text = text,
                                  .effect = {.on = EffectOn::choices,
                                             .error = merge->share,
                                             .subject = "the steps between neighbours"},
                                  .is_suspicion = true});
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
  }
}

}  // namespace amp_regress
