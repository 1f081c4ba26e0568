// Judges the errors that the shadow has measured, step by step.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "harness/diagnosis/findings/finding.h"
#include "harness/diagnosis/shadow/blame.h"
#include "harness/diagnosis/shadow/twins.h"

namespace amp_regress {

/// What an error is measured on. All but the last two can make a finding by themselves.
enum class Subject : std::uint8_t {
  gradients,
  changed_gradients,  ///< By code between the backward pass and the update.
  choices,            ///< Of one ranking.
  outputs,
  variation,    ///< Of one output, along its last axis.
  drift,        ///< Of frozen tensors.
  comparisons,  ///< Of one op, beside the count of its rarer answer.
  buckets,      ///< That one op finds for positions or data.
  module_gradients,
  decisions,  ///< The masks or signs of one op.
};

/// One subject's error within one step. For choices, comparisons and decisions, the sums are
/// counts.
struct Deviation {
  Blame blame;
  std::array<double, version_count> left{};  ///< The error in each suspect's version.
  Blame scores;                              ///< Of a ranking: its error, beside their spread.
  bool is_trained_on = false;                ///< A differentiated op depends on its picks.
  bool is_in_module = false;                 ///< Outside one, inference only decodes its outputs.
};

/// The origins that are exact in one version, in order of their numbers.
using Suspect = std::vector<int>;

class Ledger {
 public:
  explicit Ledger(CodePlaces& places) : places_(&places) {}

  /// Chooses whom the next step tests, among the lines that it blames and those of `patterns`.
  void choose_suspects(const std::vector<Finding>& patterns);
  [[nodiscard]] bool is_exact_in(std::size_t version, int origin) const;
  void dismiss_suspects() { suspects_.clear(); }
  [[nodiscard]] bool has_suspects() const { return !suspects_.empty(); }
  [[nodiscard]] bool has_untested_suspect() const { return has_untested_; }

  /// `number` tells the places, modules or outputs of a subject apart.
  Deviation& at(Subject subject, int number = 0) { return step_[{subject, number}]; }

  /// A step in which twins were lost is not `complete`, and refutes nothing.
  void end_step(bool trains, bool complete);

  /// Gives `patterns` their effects, drops those that were refuted, and adds its own findings.
  [[nodiscard]] std::vector<Finding> with_measurements(std::vector<Finding> patterns) const;

  /// Over all steps, with their loss scales divided out.
  [[nodiscard]] std::optional<double> error_of(Subject subject,
                                               std::optional<int> number = {}) const;

  [[nodiscard]] const std::optional<Fault>& worst_rounding() const { return worst_rounding_; }

 private:
  using Key = std::pair<Subject, int>;
  struct Culprit {
    Suspect origins;
    std::vector<Share> shares;  ///< Those of the origins, largest first.
    Effect effect;
  };
  struct History {
    double error = 0;
    double size = 0;
    double largest_size = 0;
    int steps = 0;
    int damaged_steps = 0;
    int latest_in_a_row = 0;
    bool was_tested = false;
    bool needs_inference = false;  ///< It only counts in a run that never trains.
    std::optional<Culprit> culprit;
  };
  struct Test {
    int steps = 0;
    int complete_steps = 0;
    std::optional<Effect> help;
    Subject helped = Subject::gradients;
  };

  void judge(Subject subject, const Deviation& deviation, History& history) const;
  void note_rounding(const Blame& gradients);
  void note_help(Subject subject, const Deviation& deviation);
  [[nodiscard]] std::vector<const std::pair<const Key, History>*> damaged() const;

  CodePlaces* places_;
  bool trains_ = false;
  bool has_untested_ = false;
  std::map<Key, Deviation> step_;
  std::map<Key, History> histories_;
  /// For each version from 1 on, with the identity of its pattern finding if it has one.
  std::vector<std::pair<std::string, Suspect>> suspects_;
  std::map<std::string, Test> tests_;
  std::optional<Fault> worst_rounding_;
};

}  // namespace amp_regress
