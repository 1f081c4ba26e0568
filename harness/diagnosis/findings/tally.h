#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "harness/diagnosis/findings/finding.h"

namespace amp_regress {

/// When damage at one place comes from the code, and not the chance of one batch.
enum class Persistence : std::uint8_t {
  lasting,  ///< In half of the steps, or in the latest two: a counter stalls late.
  /// The same, unless the damage has ended for good, as that of a warm-up's first small updates
  /// does.
  beyond_the_start,
  more_than_once,  ///< The same, and in more than one step.
  from_the_start,  ///< In half of the steps, the first among them.
  always,
  once,  ///< In any step: no sound code does this to any batch.
};

/// How one detector counts.
struct Rule {
  FindingKind kind;
  Cause cause;
  Persistence persistence = Persistence::lasting;
  /// Whether a step needs damage in half of its calls at a place, or only in one.
  bool needs_most_calls = false;
};

/// Counts, for each place in the code, the examined steps with and without damage. A call that
/// shows nothing either way, such as an update of 0, is not told to it.
class Tally {
 public:
  /// `rule` has to outlive the tally.
  void note_sound(const Rule& rule, const Site& site);
  /// The rule gives the kind and the cause.
  void note_damage(const Rule& rule, Finding finding);
  void end_step();

  /// Worst first. The same line in several modules is as yet several findings.
  [[nodiscard]] std::vector<Finding> findings() const;

 private:
  struct Count {
    int calls = 0;
    int damaged_calls = 0;
    std::optional<Finding> worst_call;
    int steps = 0;
    int damaged_steps = 0;
    int latest_in_a_row = 0;
    bool first_was_damaged = false;
    bool came_after_a_sound_step = false;
    std::optional<Finding> finding;
  };

  Count& count_at(const Rule& rule, const Site& site);

  std::map<std::tuple<SourceLine, std::string, std::string, const Rule*>, Count> counts_;
};

/// Makes one finding of those that are the same in several modules.
std::vector<Finding> merged_by_line(const std::vector<Finding>& findings);

}  // namespace amp_regress
