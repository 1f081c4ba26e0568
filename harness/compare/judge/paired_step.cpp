#include "harness/compare/judge/paired_step.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "harness/compare/judge/allowances.h"

namespace amp_regress {

void RunState::advance_to(const TracedStep& step) {
  if (step.is_thinned || step.begins_process) *this = {};
  for (const Probe& probe : step.probes) {
    if (probe.kind > ProbeKind::buffer) continue;
    const auto [entry, is_new] = numbers_.try_emplace(probe.site.name, probes_.size());
    if (is_new) probes_.emplace_back();
    probes_[entry->second] = probe;
  }
}

PairedStep::PairedStep(int step, const TracedStep& of_a, const RunState& state_a,
                       const TracedStep& of_b, const RunState& state_b, const NameMap& name_map)
    : number(step), a(of_a), b(of_b), names(name_map) {
  using enum ProbeKind;
  pair(a.probes, b.probes, input);
  is_in_order = std::ranges::all_of(pairs(input), [](const ProbePair& one) {
    const double placed = distance_between(one.a->sketch, one.b->sketch, true)->relative();
    return !are_a_rounding_apart(one.a->sketch, one.b->sketch) ||
           placed <= 2 * one.rounding() + allowances::least_for_twins;
  });
  for (const ProbeKind kind : {weight, buffer}) pair(state_a.probes(), state_b.probes(), kind);
  for (const ProbeKind kind :
       {optimizer_state, draw, output, loss, gradient, applied_gradient, update}) {
    pair(a.probes, b.probes, kind);
  }
}

void PairedStep::pair(const std::vector<Probe>& of_a, const std::vector<Probe>& of_b,
                      ProbeKind kind) {
  const auto key_of = [](const Probe& probe, std::string_view name) {
    const std::int64_t width = probe.sketch.width;
    return std::tuple(name, width == 0 ? "" : probe.site.op, probe.turn, probe.is_evaluation,
                      width);
  };
  std::multimap<decltype(key_of({}, {})), const Probe*> waiting;
  for (const Probe& probe : of_b) {
    if (probe.kind == kind) waiting.emplace(key_of(probe, names.as_in_a(probe.site.name)), &probe);
  }
  OfKind& all = kinds_.at(static_cast<int>(kind));
  for (const Probe& probe : of_a) {
    if (probe.kind != kind) continue;
    const auto [found, end] = waiting.equal_range(key_of(probe, probe.site.name));
    const auto distance = found == end
                              ? std::nullopt
                              : distance_between(probe.sketch, found->second->sketch, is_in_order);
    if (!distance) {
      all.only_in_a.push_back(&probe);
      continue;
    }
    all.by_name.emplace(probe.site.name, all.pairs.size());
    all.pairs.push_back({&probe, found->second, *distance});
    waiting.erase(found);
  }
  for (const auto& [key, probe] : waiting) all.only_in_b.push_back(probe);
  std::ranges::sort(all.only_in_b);
}

const ProbePair* PairedStep::find(ProbeKind kind, std::string_view name) const {
  const auto found = at(kind).by_name.find(name);
  return found == at(kind).by_name.end() ? nullptr : &at(kind).pairs[found->second];
}

double PairedStep::rounding() const {
  return std::ldexp(1, -std::min(a.fraction_bits, b.fraction_bits) - 1);
}

std::optional<std::array<double, 2>> PairedStep::fact(std::string_view name) const {
  const auto in_a = a.facts.find(name);
  const auto in_b = b.facts.find(name);
  if (in_a == a.facts.end() || in_b == b.facts.end()) return std::nullopt;
  return std::array{in_a->second, in_b->second};
}

DiffPlace PairedStep::place_of(const Probe& probe) const {
  const ProbeSite& site = probe.site;
  const bool is_tensors = probe.sketch.width == 0;
  const bool has_op = probe.kind != ProbeKind::input && probe.kind != ProbeKind::output;
  return {.module = names.shown(is_tensors ? parent_of(site.name) : site.name),
          .op = std::string(has_op ? site.op : ""),
          .arguments = std::string(site.arguments),
          .file = std::string(site.file),
          .line = site.line,
          .code = std::string(site.code)};
}

RunDifference PairedStep::difference_at(const ProbePair& pair, std::string phase, std::string kind,
                                        std::string text) const {
  return {.step = number,
          .phase = std::move(phase),
          .kind = std::move(kind),
          .text = std::move(text),
          .a = place_of(*pair.a),
          .b = place_of(*pair.b),
          .error = pair.distance.relative()};
}

Distance distance_over(const std::vector<ProbePair>& pairs, double factor) {
  Distance squares;
  for (const ProbePair& pair : pairs) {
    const Distance one = *distance_between(pair.a->sketch, pair.b->sketch, false, factor);
    squares.apart += one.apart * one.apart;
    squares.size += one.size * one.size;
  }
  return {std::sqrt(squares.apart), std::sqrt(squares.size)};
}

double common_factor(const std::vector<ProbePair>& pairs) {
  std::vector<double> factors;
  for (const ProbePair& pair : pairs) {
    const auto& a = pair.a->sketch.sums;
    const auto& b = pair.b->sketch.sums;
    const double factor = std::inner_product(a.begin(), a.end(), b.begin(), 0.0) /
                          std::inner_product(b.begin(), b.end(), b.begin(), 0.0);
    if (std::isnormal(factor)) factors.push_back(factor);
  }
  if (factors.empty()) return 1;
  const auto middle = factors.begin() + std::ssize(factors) / 2;
  std::ranges::nth_element(factors, middle);
  return *middle;
}

std::string share_text(double share) {
  if (share < 1e-3) return fmt::format("{:.1e}", share);
  return share < 0.1 ? fmt::format("{:.2g}%", 100 * share) : fmt::format("{:.0f}%", 100 * share);
}

}  // namespace amp_regress
