// The answer to "where do two runs part, and is it rounding or a bug?"
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace amp_regress {

/// From the closest to the furthest.
enum class Relation : std::uint8_t { identical, rounding, different };

std::string_view name_of(Relation relation);

/// Where one run was at a difference. What is unknown is empty.
struct DiffPlace {
  std::string module;
  std::string op;
  std::string arguments;
  std::string file;
  int line = 0;
  std::string code;
};

struct RunDifference {
  int step = 0;       ///< As in A.
  std::string phase;  ///< "start", "forward", "backward" or "update".
  /// What differs, such as "weights" or "batch". docs/reference/files.md lists them.
  std::string kind;
  std::string text;
  DiffPlace a;
  DiffPlace b;
  bool is_in_a = false;           ///< A's place tells more than B's, as when B lacks the op.
  std::optional<double> error;    ///< Relative, in the L2 norm.
  std::optional<double> allowed;  ///< What rounding could have made it.

  [[nodiscard]] const DiffPlace& place() const { return is_in_a ? a : b; }
};

/// How far B is from A, relative to their L2 norm.
struct ModuleDistance {
  std::string module;
  std::optional<double> output;
  std::optional<double> gradient;
};

struct DiffSide {
  std::string name;    ///< Its folder.
  int first_step = 0;  ///< As in A.
  std::vector<double> loss;
  std::vector<double> gradient_norm;
};

struct Resumption {
  bool is_b = true;  ///< The run that resumed.
  int step = 0;      ///< As in A.
  std::vector<std::string> not_restored;
};

struct RunDiff {
  Relation verdict = Relation::identical;
  std::optional<RunDifference> first_difference;  ///< For `rounding`, where the bits first differ.
  std::vector<ModuleDistance> modules;            ///< In the step of that difference.
  DiffSide a;
  DiffSide b;
  bool is_of_calls = false;  ///< Of two functions, and so without steps.
  int compared_steps = 0;
  std::optional<Resumption> resumed;
  std::vector<std::string> changes;  ///< In packages, switches and arguments.
  std::vector<std::string> notes;
  std::vector<std::string> not_compared;

  /// Whether `diff` exits with 1.
  [[nodiscard]] bool fails(bool is_tolerant) const {
    return verdict > (is_tolerant ? Relation::rounding : Relation::identical);
  }
};

std::string headline_of(const RunDiff& diff);
/// For a terminal.
std::string describe(const RunDiff& diff);
std::string diff_json(const RunDiff& diff);

}  // namespace amp_regress
