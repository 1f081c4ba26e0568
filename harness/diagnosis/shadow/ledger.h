// Judges the errors that the shadow has measured, step by step.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "harness/diagnosis/shadow/subjects.h"

namespace amp_regress {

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

  /// For the result of an op outside any model, which `blame` belongs to. It takes the place of
  /// `inputs`: only what the code ends up with is judged, and not a small term on the way.
  Deviation& result_at(Subject subject, int place, const Source& blame,
                       std::span<const Source> inputs);
  /// In a step that trains, they only lead up to the loss, or go to the log.
  void forget_results() { results_.clear(); }

  /// A step that the shadow joined late has too small an error, and only counts if that does harm.
  void end_step(Stage stage, bool is_partial);

  /// Drops the suspicions whose lines do not matter, gives the others the effects that it has
  /// measured, and adds its own findings.
  [[nodiscard]] std::vector<Finding> with_measurements(std::vector<Finding> patterns) const;

  /// Over all steps, with their loss scales divided out.
  [[nodiscard]] std::optional<double> error_of(Subject subject,
                                               std::optional<int> number = {}) const;

  [[nodiscard]] std::optional<double> largest_error_of(Subject subject) const;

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
    bool was_refuted = false;
    bool needs_inference = false;  ///< It only counts in a run that never trains.
    std::optional<Culprit> culprit;
  };
  struct Test {
    int steps = 0;
    bool was_followed = false;  ///< To something that the shadow measures.
    std::optional<Effect> help;
    Subject helped = Subject::gradients;
  };

  [[nodiscard]] bool is_absent(int origin, const Blame& blame) const;
  void judge(Subject subject, const Deviation& deviation, History& history) const;
  void note_rounding(const Blame& gradients);
  void note_help(Subject subject, const Deviation& deviation);
  /// False if its line, made exact, helps nothing that depends on it.
  bool follow_up(Finding& suspicion) const;
  [[nodiscard]] std::vector<const std::pair<const Key, History>*> damaged() const;

  CodePlaces* places_;
  bool trains_ = false;
  bool has_untested_ = false;
  std::map<Key, Deviation> step_;
  std::map<Source, std::pair<Key, Deviation>> results_;
  std::map<Key, History> histories_;
  /// For each version from 1 on, with the identity of its pattern finding if it has one.
  std::vector<std::pair<std::string, Suspect>> suspects_;
  std::map<std::string, Test> tests_;
  std::optional<Fault> worst_rounding_;
};

}  // namespace amp_regress
