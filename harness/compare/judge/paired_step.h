#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/compare/judge/name_map.h"
#include "harness/compare/run_diff.h"
#include "harness/compare/traced_step.h"

namespace amp_regress {

/// The weights and buffers of a run as its latest step began.
class RunState {
 public:
  void advance_to(const TracedStep& step);
  [[nodiscard]] const std::vector<Probe>& probes() const { return probes_; }

 private:
  std::vector<Probe> probes_;
  std::map<std::string_view, std::size_t> numbers_;
};

struct ProbePair {
  const Probe* a;
  const Probe* b;
  Distance distance;

  [[nodiscard]] std::string_view name() const { return a->site.name; }
  [[nodiscard]] bool has_same_bits() const { return a->sketch.bits == b->sketch.bits; }
  [[nodiscard]] double gap() const { return std::max(a->sketch.gap(), b->sketch.gap()); }
  [[nodiscard]] double rounding() const {
    return std::max(a->sketch.rounding(), b->sketch.rounding());
  }
};

/// One step of both runs, with what they share side by side. Single ops are not paired.
class PairedStep {
 public:
  PairedStep(int step, const TracedStep& of_a, const RunState& state_a, const TracedStep& of_b,
             const RunState& state_b, const NameMap& name_map);

  /// In A's order.
  [[nodiscard]] const std::vector<ProbePair>& pairs(ProbeKind kind) const { return at(kind).pairs; }
  /// Those that the other run lacks, or has in another size.
  [[nodiscard]] const std::vector<const Probe*>& only_in_a(ProbeKind kind) const {
    return at(kind).only_in_a;
  }
  [[nodiscard]] const std::vector<const Probe*>& only_in_b(ProbeKind kind) const {
    return at(kind).only_in_b;
  }
  /// By A's name, or null.
  [[nodiscard]] const ProbePair* find(ProbeKind kind, std::string_view name) const;

  [[nodiscard]] bool is_thinned() const { return a.is_thinned || b.is_thinned; }
  /// One rounding in the coarser run's arithmetic.
  [[nodiscard]] double rounding() const;
  /// The value in A and in B, if both have it.
  [[nodiscard]] std::optional<std::array<double, 2>> fact(std::string_view name) const;

  [[nodiscard]] DiffPlace place_of(const Probe& probe) const;
  /// With the step and both places filled in.
  [[nodiscard]] RunDifference difference_at(const ProbePair& pair, std::string phase,
                                            std::string kind, std::string text) const;

  int number;
  const TracedStep& a;
  const TracedStep& b;
  const NameMap& names;
  /// Both have their samples in the same order.
  bool is_in_order = false;

 private:
  struct OfKind {
    std::vector<ProbePair> pairs;
    std::vector<const Probe*> only_in_a;
    std::vector<const Probe*> only_in_b;
    std::map<std::string_view, std::size_t> by_name;
  };

  [[nodiscard]] const OfKind& at(ProbeKind kind) const { return kinds_.at(static_cast<int>(kind)); }
  void pair(const std::vector<Probe>& of_a, const std::vector<Probe>& of_b, ProbeKind kind);

  std::array<OfKind, probe_kind_count> kinds_;
};

/// Of all those tensors as one.
Distance distance_over(const std::vector<ProbePair>& pairs, double factor = 1);

/// The number that B's tensors have to be multiplied by to give A's, if most agree on one.
double common_factor(const std::vector<ProbePair>& pairs);

/// "3.1%", or "2.5e-05" for a small one.
std::string share_text(double share);

}  // namespace amp_regress
