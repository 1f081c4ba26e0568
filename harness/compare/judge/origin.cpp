#include "harness/compare/judge/origin.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>
#include <tuple>
#include <unordered_map>

#include "harness/compare/judge/allowances.h"
#include "harness/io/names.h"

namespace amp_regress {
namespace {

bool is_in_graph(const Probe& probe) {
  return probe.kind == ProbeKind::backward_op ||
         (probe.kind >= ProbeKind::input && probe.kind <= ProbeKind::forward_op);
}

bool has_ops(const TracedStep& step) {
  return std::ranges::count(step.probes, ProbeKind::forward_op, &Probe::kind) > 0;
}

// With micro-batches or ranks, an op that does not run along the batch runs more often. Its results
// then add up to the whole batch's, as a loss does, or each equals it, as a mask does.
bool is_repeated(const Sketch& whole, Sketch parts, double within) {
  if (whole.count == 0 || parts.count % whole.count != 0) return false;
  const auto times = static_cast<double>(parts.count) / static_cast<double>(whole.count);
  parts.count = whole.count;
  parts.squares = whole.squares;
  const auto agrees = [&] { return distance_between(whole, parts, false)->relative() <= within; };
  if (agrees()) return true;
  for (double& sum : parts.sums) sum /= times;
  return agrees();
}

class Search {
 public:
  Search(const TracedStep& own, const TracedStep& other, bool is_backward, bool in_order,
         double within, double factor)
      : own_(own),
        is_backward_(is_backward),
        in_order_(in_order),
        within_(within),
        factor_(factor) {
    for (const Probe& probe : other.probes) {
      if (belongs(probe)) by_width_.emplace(probe.sketch.width, &probe.sketch);
    }
  }

  /// One that `is_suspect` goes ahead of all others.
  [[nodiscard]] const Probe* behind(const Probe& start, const auto& is_suspect) const {
    std::vector<int> waiting = start.sources;
    std::set<int> seen;
    const Probe* earliest = nullptr;
    const Probe* suspect = nullptr;
    while (!waiting.empty()) {
      const int number = waiting.back();
      waiting.pop_back();
      const Probe& probe = own_.probes[number];
      if (!seen.insert(number).second || !belongs(probe) || has_partner(probe.sketch)) continue;
      if (earliest == nullptr || &probe < earliest) earliest = &probe;
      if (is_suspect(probe) && (suspect == nullptr || &probe < suspect)) suspect = &probe;
      waiting.insert(waiting.end(), probe.sources.begin(), probe.sources.end());
    }
    return suspect == nullptr ? earliest : suspect;
  }

 private:
  [[nodiscard]] bool belongs(const Probe& probe) const {
    return is_in_graph(probe) && (probe.kind == ProbeKind::backward_op) == is_backward_;
  }

  [[nodiscard]] bool has_partner(const Sketch& own) const {
    const auto [first, last] = by_width_.equal_range(own.width);
    return std::any_of(first, last, [&](const auto& entry) {
      Sketch other = *entry.second;
      other.scale(factor_);
      const auto distance = distance_between(own, other, in_order_);
      return distance ? distance->relative() <= within_
                      : is_repeated(own, other, within_) || is_repeated(other, own, within_);
    });
  }

  const TracedStep& own_;
  bool is_backward_;
  bool in_order_;
  double within_;
  double factor_;
  std::unordered_multimap<std::int64_t, const Sketch*> by_width_;
};

// Whether the other run has that op in that module as often. If not, it is the change itself, and
// the other run's origin is only the first op to be affected.
bool is_in_both(const PairedStep& step, const Probe& probe, bool is_of_a) {
  const std::string_view module = is_of_a ? probe.site.name : step.names.as_in_a(probe.site.name);
  const auto count_in = [&](const TracedStep& run, bool is_a) {
    return std::ranges::count_if(run.probes, [&](const Probe& one) {
      return one.kind == probe.kind && one.site.op == probe.site.op &&
             (is_a ? one.site.name : step.names.as_in_a(one.site.name)) == module;
    });
  };
  return count_in(step.a, true) == count_in(step.b, false);
}

// Arguments are stored as "eps=1e-05, approximate=tanh", without those that have their default.
std::string formula_in(std::string_view arguments) {
  std::string formula;
  for (const std::string& one : split(arguments, ',')) {
    for (const std::string_view name : {"approximate=", "eps=", "negative_slope="}) {
      if (const auto start = one.find(name); start <= 1) formula += one.substr(start);
    }
  }
  return formula;
}

// The number by which a backward op multiplies its gradient, if that is all it does.
std::optional<double> gain_of(const Probe& probe) {
  constexpr std::string_view key = "other=";
  const bool divides = probe.site.op.starts_with("aten::div");
  if (probe.kind != ProbeKind::backward_op || !probe.site.arguments.starts_with(key) ||
      !(divides || probe.site.op.starts_with("aten::mul"))) {
    return std::nullopt;
  }
  const double number =
      std::strtod(std::string(probe.site.arguments.substr(key.size())).c_str(), nullptr);
  const double gain = divides ? 1 / number : number;
  const bool counts =
      std::isnormal(gain) && gain > 0 && std::abs(gain - 1) > allowances::least_gain;
  return counts ? std::optional(gain) : std::nullopt;
}

// How much longer than in the other run the module's next backward op makes its result. Or 0.
double next_ratio(const PairedStep& step, const Probe& scaling, bool is_of_a) {
  const std::vector<Probe>& own = (is_of_a ? step.a : step.b).probes;
  const auto number = static_cast<int>(&scaling - own.data());
  for (const Probe& next : own) {
    if (next.site.name != scaling.site.name || std::ranges::count(next.sources, number) == 0) {
      continue;
    }
    for (const Probe& other : (is_of_a ? step.b : step.a).probes) {
      const auto& [a, b] = is_of_a ? std::tie(next, other) : std::tie(other, next);
      if (a.kind == scaling.kind && a.site.name == step.names.as_in_a(b.site.name) &&
          std::tie(a.kind, a.site.op, a.turn, a.sketch.count) ==
              std::tie(b.kind, b.site.op, b.turn, b.sketch.count)) {
        return next.sketch.size() / other.sketch.size();
      }
    }
  }
  return 0;
}

// `probe` multiplies by `gain` in one run only, and `pair` is its module's largest gradient.
std::optional<RunDifference> difference_by_gain(const PairedStep& step, const Probe& probe,
                                                bool is_a, const ProbePair& pair, double gain,
                                                double factor) {
  const double ratio = next_ratio(step, probe, is_a) * (is_a ? 1 / factor : factor);
  const auto apart = [&](double more) {
    return distance_between(pair.a->sketch, pair.b->sketch, false, factor * more)->relative();
  };
  // The other run may multiply later on, and then the gradient speaks against it.
  if (!(std::abs(ratio - gain) < std::abs(gain - 1) / 2) ||
      !(apart(is_a ? gain : 1 / gain) < 2 * apart(1))) {
    return std::nullopt;
  }
  RunDifference found =
      step.difference_at(pair, "backward", "gradient",
                         fmt::format("Only {} multiplies the gradient of {} by {:.4g}.",
                                     is_a ? 'A' : 'B', step.names.shown(pair.name()), gain));
  found.error = std::abs(gain - 1) / std::max(1.0, gain);
  place_at_origin(found, step, pair,
                  {.a = is_a ? &probe : nullptr, .b = is_a ? nullptr : &probe, .is_in_a = is_a});
  return found;
}

}  // namespace

std::optional<RunDifference> other_gain_in_backward(const PairedStep& step, double factor) {
  std::map<std::string_view, const ProbePair*> largest;  // By module.
  for (const ProbePair& pair : step.pairs(ProbeKind::gradient)) {
    const ProbePair*& known = largest[parent_of(pair.name())];
    if (known == nullptr || pair.distance.size > known->distance.size) known = &pair;
  }
  for (const bool is_a : {false, true}) {
    const TracedStep& run = is_a ? step.a : step.b;
    for (const Probe& probe : run.probes) {
      const auto gain = gain_of(probe);
      if (!gain) continue;
      const auto owned = largest.find(is_a ? probe.site.name : step.names.as_in_a(probe.site.name));
      if (owned == largest.end() || is_in_both(step, probe, is_a)) continue;
      if (auto found = difference_by_gain(step, probe, is_a, *owned->second, *gain, factor))
        return found;
    }
  }
  return std::nullopt;
}

std::optional<RunDifference> other_formula(const PairedStep& step) {
  std::map<std::string_view, std::array<std::vector<const Probe*>, 2>> by_module;
  for (const bool is_b : {false, true}) {
    for (const Probe& probe : (is_b ? step.b : step.a).probes) {
      if (probe.kind != ProbeKind::forward_op || probe.is_evaluation) continue;
      const std::string_view module = is_b ? step.names.as_in_a(probe.site.name) : probe.site.name;
      by_module[module].at(is_b ? 1 : 0).push_back(&probe);
    }
  }
  std::optional<ProbePair> first;
  for (const auto& [module, ops] : by_module) {
    const auto op_of = [](const Probe* probe) { return probe->site.op; };
    if (!std::ranges::equal(ops[0], ops[1], {}, op_of, op_of)) continue;
    const auto [a, b] = std::ranges::mismatch(ops[0], ops[1], [](const Probe* x, const Probe* y) {
      return x->site.arguments == y->site.arguments ||
             formula_in(x->site.arguments) == formula_in(y->site.arguments);
    });
    if (a == ops[0].end() || (first && first->a < *a)) continue;
    first = {*a, *b,
             distance_between((*a)->sketch, (*b)->sketch, step.is_in_order).value_or(Distance{})};
  }
  if (!first) return std::nullopt;
  return step.difference_at(
      *first, "forward", "output",
      fmt::format("{} has other arguments. In this step that moves its result by only {}.",
                  first->a->site.op, share_text(first->distance.relative())));
}

OpOrigin origin_of(const PairedStep& step, const ProbePair& pair, double error, double noise,
                   double factor) {
  if (!has_ops(step.a) || !has_ops(step.b)) return {};
  const bool is_backward = pair.a->kind == ProbeKind::gradient;
  const double within =
      std::min(error / 3, std::sqrt(error * std::max(noise, allowances::same_start)));
  // Ops behind two attention kernels may have no partners only because of their layout. An op that
  // just one run has, in the very module whose gradient differs, is the better guess.
  const auto is_added_in = [&](bool is_a) {
    return [&, is_a](const Probe& probe) {
      return is_backward && probe.site.name == parent_of((is_a ? pair.a : pair.b)->site.name) &&
             !is_in_both(step, probe, is_a);
    };
  };
  OpOrigin origin{.a = Search(step.a, step.b, is_backward, step.is_in_order, within, factor)
                           .behind(*pair.a, is_added_in(true)),
                  .b = Search(step.b, step.a, is_backward, step.is_in_order, within, 1 / factor)
                           .behind(*pair.b, is_added_in(false))};
  origin.is_in_a = origin.a != nullptr &&
                   (origin.b == nullptr ||
                    (!is_in_both(step, *origin.a, true) && is_in_both(step, *origin.b, false)));
  return origin;
}

bool only_moves_rows(const PairedStep& step, const ProbePair& before, const ProbePair& pair) {
  const auto in_order = [](const ProbePair& one) {
    Sketch as_a = one.b->sketch;
    as_a.shapes = one.a->sketch.shapes;
    return distance_between(one.a->sketch, as_a, /*in_order=*/true)->relative();
  };
  const auto ends_with_own_op = [&](const TracedStep& run, const Probe& output, bool is_a) {
    if (output.sources.empty()) return false;
    const Probe& last = run.probes[output.sources.front()];
    return last.site.name == output.site.name && !is_in_both(step, last, is_a);
  };
  return in_order(before) < allowances::rows_in_place && in_order(pair) > allowances::rows_moved &&
         (ends_with_own_op(step.a, *pair.a, true) || ends_with_own_op(step.b, *pair.b, false));
}

void place_at_origin(RunDifference& difference, const PairedStep& step, const ProbePair& pair,
                     const OpOrigin& origin) {
  const auto place = [&](const TracedStep& run, const Probe& start, const Probe* found) {
    if (found != nullptr) return step.place_of(*found);
    DiffPlace own = step.place_of(start);
    if (start.sources.empty()) return own;
    const DiffPlace last = step.place_of(run.probes[start.sources.front()]);
    return last.module == own.module ? last : own;
  };
  difference.a = place(step.a, *pair.a, origin.a);
  difference.b = place(step.b, *pair.b, origin.b);
  difference.is_in_a = origin.is_in_a;
}

}  // namespace amp_regress
