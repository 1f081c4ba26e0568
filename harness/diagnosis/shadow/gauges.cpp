#include "harness/diagnosis/shadow/gauges.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness/trace/finding_thresholds.h"

namespace amp_regress {
namespace {

double count_of(const at::Tensor& tensor) { return static_cast<double>(tensor.numel()); }

bool has_plain_memory(const at::Tensor& tensor) { return tensor.defined() && tensor.has_storage(); }

}  // namespace

Gauges::Gaps Gauges::gaps_of(const at::Tensor& real, const Compare& compare) {
  const Twin* const twin = twins_.find(real);
  const at::Tensor ours = widened(real);
  const at::Tensor exact = twin == nullptr ? ours : twins_.version_of(real, 0);
  Gaps gaps{.blame = twin == nullptr ? nullptr : twin->blame};
  gaps.of_version.fill(compare(ours, exact));
  for (std::size_t version = 1; version < version_count; ++version) {
    const at::Tensor values = twins_.version_of(real, version);
    if (values.defined()) gaps.of_version.at(version) = compare(values, exact);
  }
  return gaps;
}

Gauges::Gaps Gauges::gaps_of(const at::Tensor& real, Masks masks) {
  return gaps_of(real, [&](const at::Tensor& values, const at::Tensor& exact) {
    return meter_.gap(values, exact, masks);
  });
}

Deviation& Gauges::enter(Subject subject, int number, const Gaps& gaps, double weight) {
  return add(ledger_.at(subject, number), gaps, weight);
}

Deviation& Gauges::add(Deviation& deviation, const Gaps& gaps, double weight) {
  const double error = weight * gaps.of_version[0]->error();
  if (gaps.blame) deviation.blame.add_shares(*gaps.blame, error);
  deviation.blame.error += error;
  deviation.blame.size += weight * gaps.of_version[0]->size();
  for (std::size_t version = 1; version < version_count; ++version) {
    deviation.left.at(version) += weight * gaps.of_version.at(version)->error();
  }
  return deviation;
}

void Gauges::measure_gradient(const at::Tensor& gradient, int module, double loss_scale) {
  const double weight = count_of(gradient) / (loss_scale * loss_scale);
  meter_.then([this, gaps = gaps_of(gradient, Masks::count), module, weight] {
    enter(Subject::gradients, 0, gaps, weight);
    enter(Subject::module_gradients, module, gaps, weight);
  });
}

void Gauges::measure_other_gradient(const at::Tensor& gradient, double loss_scale) {
  const double weight = count_of(gradient) / (loss_scale * loss_scale);
  meter_.then([this, gaps = gaps_of(gradient, Masks::count), weight] {
    enter(Subject::other_gradients, 0, gaps, weight);
  });
}

void Gauges::measure_changed_gradient(const at::Tensor& gradient) {
  meter_.then([this, gaps = gaps_of(gradient, Masks::count), weight = count_of(gradient)] {
    enter(Subject::changed_gradients, 0, gaps, weight);
  });
}

void Gauges::measure_output(const at::Tensor& output, int number) {
  const double weight = count_of(output);
  meter_.then([this, gaps = gaps_of(output, Masks::leave_out), number, weight,
               is_evaluation = !at::GradMode::is_enabled()] {
    enter(Subject::outputs, number, gaps, weight).is_evaluation = is_evaluation;
  });
  measure_variation(output, number, std::numeric_limits<double>::infinity());
}

void Gauges::measure_level(const at::Tensor& result, int place) {
  measure_variation(result, -1 - place, thresholds::error_of_a_level);
}

void Gauges::measure_variation(const at::Tensor& output, int number, double most_error) {
  constexpr std::int64_t shortest_line = 8;  // Fewer values may be close by chance.
  if (output.dim() == 0 || output.size(-1) < shortest_line || output.is_complex()) return;
  const Gaps gaps = gaps_of(output, [&](const at::Tensor& values, const at::Tensor& exact) {
    return meter_.gap_in_variation(values, exact, -1);
  });
  meter_.then([this, gaps, number, most_error, weight = count_of(output)] {
    if (gaps.blame->relative_error() < most_error) enter(Subject::variation, number, gaps, weight);
  });
}

void Gauges::measure_result(const at::Tensor& result, std::vector<Source> inputs, int place,
                            Stage stage) {
  has_results_ = true;
  // A mean for the log may hide what is wrong with the values behind it.
  if (count_of(result) < thresholds::fewest_choices) inputs.clear();
  meter_.then([this, gaps = gaps_of(result, Masks::leave_out), inputs = std::move(inputs), place,
               stage, weight = count_of(result)] {
    // A script that measures its own rounding error takes a difference that is 0 in fp32.
    const Gap& gap = *gaps.of_version[0];
    if (gap.roots[1] <= thresholds::same_in_fp32 * gap.roots[0]) return;
    const Subject subject = stage == Stage::setting_up ? Subject::bare_results : Subject::results;
    Deviation& deviation = ledger_.result_at(subject, place, gaps.blame, inputs);
    add(deviation, gaps, weight).is_evaluation = stage == Stage::training;
  });
}

void Gauges::forget_results() {
  if (std::exchange(has_results_, false)) meter_.then([this] { ledger_.forget_results(); });
}

void Gauges::measure_margin(const at::Tensor& side, const at::Tensor& difference, int place) {
  meter_.then([this, gaps = gaps_of(side, Masks::leave_out), place, weight = count_of(side),
               apart = twins_.find(difference)->blame] {
    const Gap& gap = *gaps.of_version[0];
    if (apart->size >= gap.error()) return;
    enter(Subject::margins, place, gaps, weight).blame.size += weight * (1 - gap.size());
  });
}

void Gauges::measure_ratio(const at::Tensor& ratio, int place, const CodePlaces& places) {
  meter_.then(
      [this, gaps = gaps_of(ratio, Masks::leave_out), place, &places, weight = count_of(ratio)] {
        if (places[place].shows_disagreement.value_or(false))
          enter(Subject::ratios, place, gaps, weight);
      });
}

void Gauges::measure_integers(const at::Tensor& values, int place, bool are_positions) {
  constexpr double largest_index = 1 << 20;  // Beyond it, integers are numbers in fixed point.
  const at::Tensor twin = twins_.version_of(values, 0);
  at::Tensor counts = twin.abs() < largest_index;
  if (are_positions) {
    counts &= twin > 0;  // A mask is added in the same way.
  } else if (twins_.find(values)->follows_product) {
    // A network's pixels or samples are uncertain by more than a unit, unlike an index of its
    // codes. Only those that a clamp holds at an end are whole.
    counts &= ((twin - twin.round()).abs() < 1e-3) & (twin.abs() < twin.abs().max());
  }
  const Gaps gaps = gaps_of(values, [&](const at::Tensor& ours, const at::Tensor& exact) {
    return meter_.share_of(((ours - exact).abs() > 0.5) & counts);
  });
  meter_.then([this, gaps, place, weight = count_of(values)] {
    enter(Subject::integers, place, gaps, weight);
  });
}

void Gauges::measure_wraps(const at::Tensor& values, at::ScalarType type,
                           const CodePlaces& places) {
  const int bits = 8 * static_cast<int>(c10::elementSize(type)) - (c10::isSignedType(type) ? 1 : 0);
  const double end = std::ldexp(1, bits);
  Gaps gaps = gaps_of(values, [&](const at::Tensor& ours, const at::Tensor& exact) {
    return meter_.share_of((ours == end) & (exact < end));
  });
  // Values at the end of their range have been clamped, and have only the last op's error.
  const int place = twins_.find(values)->place;
  gaps.blame = std::make_shared<Blame>(
      Blame{.error = 1, .shares = {{.origin = places[place].origin, .place = place, .part = 1}}});
  meter_.then([this, gaps, place, weight = count_of(values)] {
    enter(Subject::wraps, place, gaps, weight);
  });
}

void Gauges::measure_features(const at::Tensor& cast, int place, bool is_assumed) {
  constexpr std::int64_t fewest_examples = 8;
  constexpr std::int64_t most_examples = 256;
  if (cast.dim() != 2 || cast.size(0) < fewest_examples) return;
  const auto examples_in = [&](const at::Tensor& all) { return all.slice(0, 0, most_examples); };
  const at::Tensor exact = examples_in(twins_.version_of(cast, 0));
  const auto [spread, level] = at::std_mean(exact, at::IntArrayRef{0});
  // An assumed rounding gives a constant column some spread.
  const at::Tensor may_vary = examples_in(cast).ne(cast[0]).any(0).bitwise_or(!is_assumed);
  // Sines rest near 1, and a constant's spread is fp32's own noise.
  const at::Tensor varies = (level.abs() > 1.01) & (spread > 0x1p-20 * level.abs()) & may_vary;
  const at::Tensor column = (level.abs() / spread).where(varies, 0).argmax().view({1});
  const at::Tensor counts = varies.index_select(0, column);
  const Gaps gaps = gaps_of(cast, [&](const at::Tensor& values, const at::Tensor& /*exact*/) {
    return meter_.gap_in_variation(examples_in(values).index_select(1, column) * counts,
                                   exact.index_select(1, column) * counts, 0);
  });
  meter_.then([this, gaps, place] { enter(Subject::feature, place, gaps, 1); });
}

void Gauges::measure_drift(const at::Tensor& tensor, const at::Tensor& at_first) {
  const Gap* const wanted = meter_.gap(twins_.version_of(tensor, 0), at_first, Masks::leave_out);
  meter_.then([this, wanted, gaps = gaps_of(tensor, Masks::leave_out), weight = count_of(tensor)] {
    const bool cancels =
        wanted->roots[0] <= thresholds::cancelled_change * gaps.of_version[0]->roots[0];
    if (cancels) enter(Subject::drift, 0, gaps, weight);
  });
}

void Gauges::measure_step_sizes(const WideOp& op) {
  constexpr double squared_eps = 1e-12;  // Of the largest eps that is in common use.
  for (const at::Tensor& squares : op.inputs()) {
    const Twin* const twin = twins_.find(squares);
    if (twin == nullptr || twin->follows_product) continue;
    const Gaps gaps = gaps_of(squares, [&](const at::Tensor& values, const at::Tensor& exact) {
      const at::Tensor factors = ((exact + squared_eps) / (values + squared_eps)).sqrt();
      return meter_.gap(factors, at::ones_like(factors), Masks::count);
    });
    meter_.then(
        [this, gaps, weight = count_of(squares)] { enter(Subject::step_sizes, 0, gaps, weight); });
  }
}

void Gauges::measure_choices(WideOp& op, int place, bool is_in_module) {
  const at::Tensor& scores = op.inputs().at(0);
  const Ranking ranking = op.ranking();
  const std::int64_t axis = ranking.axis.value_or(0);
  const auto lines_of = [&](const at::Tensor& values) {
    return ranking.axis ? values : values.flatten();
  };
  // Two or three scores may be close by chance.
  if (scores.dim() == 0 || lines_of(scores).size(axis) < 4) return;
  at::Tensor picks = ranking.axis ? op.results().back() : op.results().back().flatten();
  if (picks.dim() < lines_of(scores).dim()) picks = picks.unsqueeze(axis);
  // Neighbours in a long order swap all the time, so a sort is judged by what it puts first.
  if (op.traits().name.ends_with("sort")) picks = picks.narrow(axis, 0, 1);
  if (picks.numel() == 0) return;
  const auto best_of = [&](const at::Tensor& values) {
    return lines_of(values).topk(picks.size(axis), axis, ranking.takes_largest);
  };
  const at::Tensor exact = lines_of(twins_.version_of(scores, 0));
  const at::Tensor last = std::get<0>(best_of(exact)).narrow(axis, picks.size(axis) - 1, 1);
  bool is_real = true;
  const Gaps gaps = gaps_of(scores, [&](const at::Tensor& values, const at::Tensor& /*exact*/) {
    const at::Tensor picked =
        exact.gather(axis, std::exchange(is_real, false) ? picks : std::get<1>(best_of(values)));
    return meter_.share_of(ranking.takes_largest ? picked < last : picked > last);
  });
  const Gap* const noise = meter_.gap_in_variation(lines_of(widened(scores)), exact, axis);
  meter_.then([this, gaps, noise, place, is_in_module, weight = count_of(picks),
               ranks_data = !twins_.find(scores)->follows_product] {
    Deviation& deviation = enter(Subject::choices, place, gaps, weight);
    deviation.is_in_module = is_in_module;
    deviation.ranks_data = ranks_data;
    deviation.scores.error += weight * noise->error();
    deviation.scores.size += weight * noise->size();
  });
  picks_[op.results().back()] = {place};
}

void Gauges::note_use(const WideOp& op, const ObservedOp& observed) {
  if (picks_.empty()) return;
  std::vector<int> places;
  for (const c10::IValue& argument : observed.arguments()) {
    visit_each_tensor(argument, [&](const at::Tensor& tensor) {
      const std::vector<int>* const theirs =
          has_plain_memory(tensor) ? picks_.find(tensor) : nullptr;
      if (theirs != nullptr) places.insert(places.end(), theirs->begin(), theirs->end());
    });
  }
  if (places.empty()) return;
  std::ranges::sort(places);
  places.erase(std::ranges::unique(places).begin(), places.end());
  if (op.builds_graph() && std::ranges::any_of(op.results(), can_have_twin)) {
    return meter_.then([this, places] {
      for (const int place : places) {
        for (const Subject subject : {Subject::choices, Subject::comparisons, Subject::buckets}) {
          ledger_.at(subject, place).is_trained_on = true;
        }
      }
    });
  }
  for (const at::Tensor& result : op.results()) {
    if (has_plain_memory(result)) picks_[result] = places;
  }
}

void Gauges::measure_decisions(WideOp& op, int place) {
  const auto decisions_in = [&](std::size_t version) {
    const at::Tensor result =
        op.run([&](const at::Tensor& input) { return twins_.version_of(input, version); }).at(0);
    return op.traits().treatment == Treatment::decision ? result : result > 0;
  };
  const at::Tensor& result = op.results().at(0);
  const at::Tensor exact = decisions_in(0);
  Gaps gaps;
  gaps.of_version.fill(meter_.share_of(
      exact != (op.traits().treatment == Treatment::decision ? result : result > 0)));
  for (std::size_t version = 1; version < version_count; ++version) {
    const auto has_version = [&](const at::Tensor& input) {
      return twins_.version_of(input, version).defined();
    };
    if (std::ranges::none_of(op.inputs(), has_version)) continue;
    gaps.of_version.at(version) = meter_.share_of(exact != decisions_in(version));
  }
  const bool compares = result.scalar_type() == at::kBool && result.numel() > 0;
  const Gap* const trues = compares ? meter_.share_of(exact) : nullptr;
  bool finds_buckets = at::isIntegralType(result.scalar_type(), /*includeBool=*/false);
  std::vector<std::shared_ptr<const Blame>> sides;
  for (const at::Tensor& input : op.inputs()) {
    const Twin* const twin = twins_.find(input);
    if (twin == nullptr) continue;
    sides.push_back(twin->blame);
    finds_buckets = finds_buckets && !twin->follows_product;
  }
  meter_.then(
      [this, gaps, trues, finds_buckets, sides, place, weight = count_of(result)]() mutable {
        gaps.blame = std::ranges::max(sides, {}, &Blame::error);
        enter(Subject::decisions, place, gaps, weight);
        if (finds_buckets) enter(Subject::buckets, place, gaps, weight);
        if (trues == nullptr) return;
        // Most answers of a comparison are the same, as in a table of overlaps, and tell nothing.
        const double rarer = std::min(trues->error(), 1 - trues->error());
        const double telling = std::max(rarer, gaps.of_version[0]->error());
        enter(Subject::comparisons, place, gaps, weight).blame.size -= weight * (1 - telling);
      });
  if (compares || finds_buckets) picks_[result] = {place};
}

}  // namespace amp_regress
