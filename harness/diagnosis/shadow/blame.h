// Which lines made the error that a tensor carries. The errors of each op are measured, but how its
// inputs share the inherited part is an estimate, which the shadow then tests.
#pragma once

#include <c10/util/SmallVector.h>

#include <compare>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "harness/diagnosis/findings/tape/op_role.h"
#include "harness/diagnosis/observed/site_tracker.h"

namespace amp_regress {

/// One op of one line, in one module and phase.
struct CodePlace {
  Site site;
  int origin = 0;
  Role role = Role::other;
  Format format = Format::fp32;  ///< That it rounds to.
  /// Root mean squares, from the call whose own error was the largest.
  double size = 0;
  double own_error = 0;
  bool takes_eps_of_bf16 = false;
  bool reads_stored_rounding = false;  ///< Its error is assumed, and not measured.
  /// Whether its first call set two evaluations against each other that agree only in fp32.
  std::optional<bool> shows_disagreement;
};

enum class DigitLoss : std::uint8_t {
  none,
  cancellation,  ///< It has made up a good part of some later value.
  disagreement,  ///< It was all that told two evaluations of one thing apart.
};

/// What the run has shown of one origin's rounding.
struct Origin {
  /// It multiplies by a weight or adds to a residual stream, as every network does in 16 bits.
  bool is_layer = false;
  DigitLoss loss = DigitLoss::none;
  int lost_at = -1;      ///< The place where that first showed.
  double noise = 0;      ///< The rounding's share of the value there.
  int latest_step = -1;  ///< In which the shadow has seen it run.
};

/// Numbers the places, and their origins. An origin is what a user can put in fp32: a line, in all
/// modules and both passes. Layers from torch.nn have no line of their own, and many may share
/// their caller's, so each of them is an origin. In C++, which has no lines, each op of a module is
/// one.
class CodePlaces {
 public:
  explicit CodePlaces(const SiteTracker& sites) : sites_(sites) {}

  void note_module_call(const std::string& path);

  /// Of the op that is running.
  int place_of(const ObservedOp& op, Role role, bool reads_stored_rounding = false);
  int origin_of(const Site& site);

  CodePlace& operator[](int place) { return places_[place]; }
  const CodePlace& operator[](int place) const { return places_[place]; }
  /// A place's site, in the step that is running.
  [[nodiscard]] Site site_now(int place) const;
  [[nodiscard]] bool is_layer_call(const Site& site) const;

  [[nodiscard]] bool has_run_in_this_step(int origin) const {
    return origins_[origin].latest_step == sites_.step();
  }
  Origin& origin(int number) { return origins_[number]; }
  [[nodiscard]] const Origin& origin(int number) const { return origins_[number]; }

 private:
  const SiteTracker& sites_;
  std::vector<Origin> origins_;
  std::vector<CodePlace> places_;
  std::map<std::tuple<int, const char*, std::size_t, const void*, Phase, bool>, int> place_numbers_;
  std::map<std::tuple<SourceLine, std::string, std::string>, int> origin_numbers_;
  std::set<std::pair<SourceLine, std::string>> module_calls_;
};

/// One origin's part in an error.
struct Share {
  int origin = 0;
  int place = 0;       ///< The op there that made most of it.
  double part = 0;     ///< Of `Blame::error`.
  int magnifier = -1;  ///< The place that has multiplied it most since, if any stands out.
  double gain = 1;     ///< By how much.
  int showed_at = -1;  ///< The latest place that has multiplied it, also after a layer.
  /// It has gone through a layer since, and is now part of the noise that every network has.
  bool has_passed_layer = false;
};

/// Both sums are of squares, so that independent errors add up.
struct Blame {
  double error = 0;
  double size = 0;
  c10::SmallVector<Share, 6> shares;  ///< The largest few, in order.

  /// Takes in `other`'s shares, as if its error were `weight`. It leaves `error` as it is.
  void add_shares(const Blame& other, double weight);
  void add_share(const Share& share);
  /// For all shares that no other place has multiplied more.
  void note_gain(int place, double gain);
  [[nodiscard]] double relative_error() const;
};

/// A tensor's, which is filled in once its measurements have been read.
using Source = std::shared_ptr<const Blame>;

}  // namespace amp_regress
