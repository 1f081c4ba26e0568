// Sums of many terms that are kept in 16 bits, and so stop taking small ones.
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "harness/diagnosis/findings/detectors.h"
#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

constexpr Rule long_sum_rule{FindingKind::long_sums, Cause::sum_rounded_away};

// A chain of additions, beside the same chain without rounding.
struct RunningSum {
  const TapeOp* start = nullptr;  ///< Made the first operand.
  const TapeOp* last = nullptr;
  int terms = 0;
  bool counts = true;  ///< Its terms are whole numbers, so it is meant to be exact.
  bool goes_on = false;
  std::vector<float> exact;
  double largest = 0;  ///< Terms may cancel, so the error is held against the sum at its largest.
};

// A sum for the log, of gradients or of a state is itself what the user gets.
void judge_sum(const TapeOp& op, double error, const std::string& terms, const RunningSum& sum,
               Tally& tally) {
  const Site& site = op.site;
  const bool is_harmful =
      error >= thresholds::harmful_sum_error || (sum.terms > 0 && sum.counts && error > 0);
  if (!is_harmful) return tally.note_sound(long_sum_rule, site);
  Finding finding{
      .site = site,
      .size = error,
      .text = fmt::format("a sum of {} terms is kept in {}, and ends {} away from the "
                          "exact sum of the same terms",
                          terms, name_of(op.result.format), percent(error)),
      .effect = {.on = made_in(site.phase), .error = error, .subject = "the sums"},
      .reach = site.phase == Phase::forward && op.matters ? reach_from(op) : Reach::none};
  if (sum.start != nullptr) finding.made_at = sum.start->site;
  tally.note_damage(long_sum_rule, std::move(finding));
}

bool is_gradient_of_cast(const TapeOp& op, const Tape& tape) {
  const std::vector<int>& readers = tape.values[op.result.value].readers;
  return op.site.phase == Phase::backward && readers.size() == 1 &&
         tape.ops[readers[0]].name == "_to_copy" && !tape.ops[readers[0]].gives_16_bits();
}

void judge_sum(const RunningSum& sum, const Tape& tape, Tally& tally) {
  if (sum.goes_on || sum.terms < thresholds::fewest_terms || sum.largest == 0) return;
  std::vector<float> errors = sum.exact;
  for (std::size_t i = 0; i < errors.size(); ++i) {
    errors[i] = std::abs(errors[i] - sum.last->result.sample[i]);
  }
  const double error = root_mean_square(errors) / sum.largest;
  if (error < thresholds::harmful_error_of_shared_cast && is_gradient_of_cast(*sum.last, tape)) {
    return tally.note_sound(long_sum_rule, sum.last->site);
  }
  judge_sum(*sum.last, error, std::to_string(sum.terms), sum, tally);
}

// The layers of a residual stream are no loop, and nor are writes to other slices of one buffer.
bool continues(const RunningSum& sum, const TapeOp& op, const TapeOperand& total) {
  return sum.last->site.path() == op.site.path() &&
         std::ranges::equal(sum.last->result.sample, total.sample);
}

// From 128 on, every bf16 value is whole.
bool is_count(const TapeOperand& term, std::size_t place, double added) {
  return added == std::floor(added) && (term.is_integer || std::abs(term.at(place)) < 128);
}

// Kahan summation subtracts one total from the next.
bool is_compensated(const TapeOp& op, const TapeOperand& total, const Tape& tape) {
  return std::ranges::any_of(tape.values[op.result.value].readers, [&](int place) {
    const TapeOp& reader = tape.ops[place];
    return reader.subtracts() && (tape.original_of(reader.inputs[0].value) == total.value ||
                                  tape.original_of(reader.inputs[1].value) == total.value);
  });
}

// A recurrence decays its total between two terms.
void carry_through_product(const TapeOp& op, std::map<int, RunningSum>& sums) {
  for (const std::size_t side : {0, 1}) {
    const auto found = sums.find(op.inputs[side].value);
    if (found == sums.end() || !continues(found->second, op, op.inputs[side])) continue;
    RunningSum sum = found->second;
    double largest_factor = 0;
    for (std::size_t i = 0; i < sum.exact.size(); ++i) {
      sum.exact[i] *= static_cast<float>(op.inputs[1 - side].at(i));
      largest_factor = std::max(largest_factor, std::abs(op.inputs[1 - side].at(i)));
    }
    if (!(largest_factor <= 1)) continue;
    sum.last = &op;
    sum.counts = false;
    sum.goes_on = true;  // Only an addition ends a sum.
    sums.emplace(op.result.value, std::move(sum));
    return;
  }
}

void add_term(const TapeOp& op, const ExaminedStep& step, std::map<int, RunningSum>& sums) {
  const auto terms_in = [&](const TapeOperand& operand) {
    const auto found = sums.find(operand.value);
    return found != sums.end() && continues(found->second, op, operand) ? found->second.terms : 0;
  };
  const bool is_second = op.role == Role::add && terms_in(op.inputs[1]) > terms_in(op.inputs[0]);
  const TapeOperand& total = op.inputs[is_second ? 1 : 0];
  if (total.sample.size() != op.result.sample.size() || is_compensated(op, total, step.tape)) {
    return;
  }
  RunningSum sum = terms_in(total) > 0
                       ? sums.at(total.value)
                       : RunningSum{.start = step.tape.maker_of(total),
                                    .exact = {total.sample.begin(), total.sample.end()}};
  if (terms_in(total) > 0) sums.at(total.value).goes_on = true;
  sum.goes_on = false;
  const TapeOperand& term = op.inputs[is_second ? 0 : 1];
  double squares = 0;
  for (std::size_t i = 0; i < sum.exact.size(); ++i) {
    sum.exact[i] += static_cast<float>(op.exact_at(i) - total.at(i));
    sum.counts = sum.counts && is_count(term, i, op.exact_at(i) - total.at(i));
    if (std::isfinite(sum.exact[i])) squares += static_cast<double>(sum.exact[i]) * sum.exact[i];
  }
  sum.largest = std::max(sum.largest, std::sqrt(squares / static_cast<double>(sum.exact.size())));
  sum.last = &op;
  ++sum.terms;
  sums.emplace(op.result.value, std::move(sum));
}

}  // namespace

void find_long_sums(const ExaminedStep& step, Tally& tally) {
  std::map<int, RunningSum> sums;  // By their latest value.
  for (const TapeOp& op : step.tape.ops) {
    if (!op.gives_16_bits()) continue;
    if (!op.wide_distance.empty()) {
      judge_sum(op, op.wide_distance[0], "many", {}, tally);
    }
    if (op.role == Role::mul) carry_through_product(op, sums);
    const bool adds = op.role == Role::add || op.role == Role::sub || op.role == Role::addcmul ||
                      op.role == Role::addcdiv;
    if (adds && !op.result.sample.empty()) add_term(op, step, sums);
  }
  for (const auto& [value, sum] : sums) judge_sum(sum, step.tape, tally);
}

}  // namespace amp_regress
