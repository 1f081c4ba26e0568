// A rounding that is small beside its value, but large beside what is later taken from that.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "harness/diagnosis/findings/detectors.h"

namespace amp_regress {
namespace {

constexpr Rule difference_rule{FindingKind::cancellation, Cause::lost_precision,
                               Persistence::from_the_start};
// Two or three values may be close by chance.
constexpr Rule short_difference_rule{FindingKind::cancellation, Cause::lost_precision,
                                     Persistence::from_the_start, /*needs_most_calls=*/true};
constexpr Rule near_zero_rule{FindingKind::cancellation, Cause::lost_precision,
                              Persistence::from_the_start, /*needs_most_calls=*/true};
constexpr Rule spread_rule{FindingKind::cancellation, Cause::lost_precision, Persistence::lasting,
                           /*needs_most_calls=*/true};

// Sixty times what one rounding to bf16 leaves: two of its eight bits are left.
constexpr double harmful_noise = 0.1;
// A ranking only swaps values that were nearly tied, as a fresh router's all are.
constexpr double harmful_noise_in_ranks = 0.2;
// Every model in bf16 rounds scores of up to 16, and so moves their weights by this much.
constexpr double ordinary_score_nats = 0x1p-5;

const Rule& rule_for(const TapeOp& difference) {
  const std::int64_t count = std::max(difference.inputs[0].count, difference.inputs[1].count);
  return count < 4 ? short_difference_rule : difference_rule;
}

// In a later step, either side may have the larger error.
void note_sound_difference(const TapeOp& op, const ExaminedStep& step, Tally& tally) {
  for (const std::size_t side : {0, 1}) {
    const int origin = step.errors.of(op.inputs[side]).origin;
    if (origin != nowhere) tally.note_sound(rule_for(op), step.tape.ops[origin].site);
  }
}

// The same computation twice has the same rounding, and gives exactly 0. Training then moves one
// side away. That is harmless where the difference is only to be made small, as in a distillation,
// but an exponential turns it into the weights of the gradients. Returns whether that is yet to
// be seen.
bool judge_equal_sides(const TapeOp& op, const RoundingError& error, const ExaminedStep& step,
                       Tally& tally) {
  const Site& origin = step.tape.ops[error.origin].site;
  const TapeOp* const use = step.errors.use_of(op, 0);
  if (use == nullptr) return true;
  if (use->role != Role::exponential) {
    note_sound_difference(op, step, tally);
    return false;
  }
  const int first = step.errors.of(op.inputs[0]).origin;
  const int second = step.errors.of(op.inputs[1]).origin;
  const TapeOp* const coarse_use = step.errors.use_of(op, 4 * noticeable_nats);
  if (first == second || std::min(first, second) == nowhere || coarse_use != use) return true;
  const std::string text = fmt::format(
      "{} leaves an error of about {:.2g}, which hides all of the difference that {} takes and {} "
      "then uses",
      step.errors.describe(error.origin), error.absolute, op_and_line(op.site),
      op_in_words(use->site));
  tally.note_damage(rule_for(op), {.site = origin, .size = 1, .text = text});
  return false;
}

void note_noisy_difference(const TapeOp& op, const TapeOp& use, const RoundingError& error,
                           double size, const ExaminedStep& step, Tally& tally) {
  const std::string text = fmt::format(
      "{} leaves an error of about {:.2g}, which is {} of the difference that {} takes{}",
      step.errors.describe(error.origin), error.absolute, percent(error.absolute / size),
      op_and_line(op.site), &use == &op ? "" : " and " + op_in_words(use.site) + " then uses");
  tally.note_damage(rule_for(op), {.site = step.tape.ops[error.origin].site,
                                   .size = error.absolute / size,
                                   .text = text,
                                   .can_be_refuted = !step.errors.is_stored(error.origin)});
}

void judge_residual(const TapeOp& op, const ExaminedStep& step, Tally& tally) {
  if (op.inputs[0].sample.size() != op.inputs[1].sample.size()) return;
  const RoundingError error = step.errors.handed_to(op);
  if (error.origin == nowhere) return;
  const double size = gap_between(op.inputs[0], op.inputs[1]);
  if (size == 0 || error.absolute < harmful_noise * size) {
    return note_sound_difference(op, step, tally);
  }
  note_noisy_difference(op, op, error, size, step, tally);
}

// A root, a logarithm or a division takes the most from the smallest differences, as in log(1 - p).
// So there each value is held against its own error.
void judge_small_differences(const TapeOp& op, const ExaminedStep& step, Tally& tally) {
  const SingularUse use = singular_use_of(op, step.tape);
  if (use.op == nullptr || !use.op->matters) return;
  const int origin = step.errors.handed_to(op).origin;
  if (origin == nowhere) return;
  const std::span<const float> values = use.input->sample;
  double noisy = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double noise = std::hypot(step.errors.of(op.inputs[0]).at(op.inputs[0].at(i)),
                                    step.errors.of(op.inputs[1]).at(op.inputs[1].at(i)));
    noisy += noise > harmful_noise * std::abs(values[i]) ? 1 : 0;
  }
  // The diagonal of a small table of distances stays under a fifth.
  const double share = noisy / static_cast<double>(values.size());
  const Site& site = step.tape.ops[origin].site;
  if (!(share >= 0.2) || values.size() < 32) return tally.note_sound(near_zero_rule, site);
  const std::string text = fmt::format(
      "{} leaves hardly a digit of {} of the differences that {} takes, and {} depends most on "
      "those",
      step.errors.describe(origin), percent(share), op_and_line(op.site),
      op_in_words(use.op->site));
  tally.note_damage(near_zero_rule, {.site = site, .size = share, .text = text});
}

// `open_origins` are those of equal sides, whose later differences say nothing yet.
void judge_difference(const TapeOp& op, const ExaminedStep& step, std::set<int>& open_origins,
                      Tally& tally) {
  const RoundingError error = step.errors.handed_to(op);
  const double size = root_mean_square(op.result.sample);
  if (error.origin == nowhere) return;
  if (size == 0) {
    if (judge_equal_sides(op, error, step, tally)) open_origins.insert(error.origin);
    return;
  }
  const bool is_noisy = error.absolute >= harmful_noise * size;
  // A plain addition of the same value must not outvote the subtraction.
  if (!is_noisy && !op.subtracts() && size >= root_mean_square(op.inputs[0].sample)) return;
  if (is_noisy && compares_precisions(op, step)) return;
  const TapeOp* const use = is_noisy ? step.errors.use_of(op, noticeable_nats) : nullptr;
  if (use == nullptr) {
    if (open_origins.contains(error.origin)) return;
    return note_sound_difference(op, step, tally);
  }
  note_noisy_difference(op, *use, error, size, step, tally);
}

// Softmax, a variance and a ranking all ignore what a row's values have in common.
void judge_spread(const TapeOp& op, const ExaminedStep& step, Tally& tally) {
  const TapeOperand& input = op.inputs[0];
  const RoundingError& error = step.errors.of(input);
  if (error.origin == nowhere) return;
  std::vector<double> sizes;
  std::vector<double> spreads;
  std::vector<double> shares;
  for (std::size_t start = 0; start < input.sample.size(); start += input.row_length) {
    const auto row = input.sample.subspan(start, input.row_length);
    // Two or three values may be close by chance.
    if (std::ranges::count_if(row, [](float x) { return !is_masked(x); }) < 4) continue;
    const double size = root_mean_square(row);
    const double noise = error.at(size);
    if (size == 0) continue;
    sizes.push_back(size);
    spreads.push_back(deviation_of(row));
    const bool is_harmless = op.role == Role::softmax && noise < ordinary_score_nats;
    shares.push_back(is_harmless ? 0 : noise / std::max(spreads.back(), noise));
  }
  if (shares.empty()) return;
  const TapeOp& origin = step.tape.ops[error.origin];
  const double share = median_of(shares);
  const double harmful = op.role == Role::rank ? harmful_noise_in_ranks : harmful_noise;
  if (share < harmful) return tally.note_sound(spread_rule, origin.site);
  const std::string text = fmt::format(
      "{} leaves an error that is {} of the spread that {} works on: its inputs are near {:.3g}, "
      "and "
      "differ by only {:.2g}",
      step.errors.describe(error.origin), percent(share), op_and_line(op.site), median_of(sizes),
      median_of(spreads));
  tally.note_damage(spread_rule, {.site = origin.site,
                                  .size = share,
                                  .text = text,
                                  .can_be_refuted = !step.errors.is_stored(error.origin)});
}

}  // namespace

void find_cancellation(const ExaminedStep& step, Tally& tally) {
  std::set<int> open_origins;
  for (const TapeOp& op : step.tape.ops) {
    if (op.site.phase != Phase::forward || !op.matters) continue;
    if (is_addition(op.role) && !op.result.is_number()) {
      judge_difference(op, step, open_origins, tally);
    }
    if (op.subtracts() && !op.result.is_number()) judge_small_differences(op, step, tally);
    if (op.role == Role::residual_loss) judge_residual(op, step, tally);
    if (compares_along_rows(op.role) && !op.inputs.empty()) judge_spread(op, step, tally);
  }
}

}  // namespace amp_regress
