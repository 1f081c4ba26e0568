// The op at which a run went wrong. Summaries only: none of these holds a tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/arithmetic/format.h"
#include "harness/diagnosis/observed/source_line.h"

namespace amp_regress {

enum class Phase : std::uint8_t { forward, backward, update };

std::string_view name_of(Phase phase);

/// Where an op ran.
struct Site {
  int step = 0;
  Phase phase = Phase::forward;
  /// As in named_modules(). A backward op has its forward op's, and an update its parameter's.
  /// Empty outside any submodule.
  std::string module;
  std::string op;           ///< The ATen op below autograd, such as "aten::convolution".
  std::string node;         ///< The autograd node that ran it, such as "MmBackward0"; else empty.
  CallSite code;            ///< A backward op has its forward op's.
  std::string model;        ///< Which one holds `module`, in a script that may have several.
  std::optional<int> rank;  ///< In a job of several processes.

  /// The module with its model ahead, as the watch was told it.
  [[nodiscard]] std::string path() const {
    return model.empty() || module.empty() ? model + module : model + '.' + module;
  }
};

/// The values of one tensor.
struct ValueRange {
  std::int64_t count = 0;
  double lowest = 0;  ///< Of the finite values, and 0 if there are none.
  double highest = 0;
  std::int64_t nans = 0;
  std::int64_t positive_infinities = 0;
  std::int64_t negative_infinities = 0;
  /// Only the least and the greatest value were seen, and one is not finite. So the counts are
  /// lower bounds, and the finite values may reach further.
  bool is_rough = false;

  [[nodiscard]] std::int64_t nonfinite() const {
    return nans + positive_infinities + negative_infinities;
  }
  [[nodiscard]] double largest() const { return highest > -lowest ? highest : -lowest; }
};

struct TensorFacts {
  std::string name;   ///< The argument's, or the name that the tensor has in the model's state.
  std::string dtype;  ///< "e4m3", "e5m2", "fp16", "bf16", "fp32" or "fp64".
  std::vector<std::int64_t> shape;
  ValueRange range;
};

enum class FaultKind : std::uint8_t {
  overflow,         ///< The exact result is too large for its format.
  running_sum,      ///< The result fits, but a sum on the way to it did not.
  undefined,        ///< Non-finite in any format, such as x / 0, log(0) or inf - inf.
  mask_overflow,    ///< A finite mask became -inf, and then did harm.
  came_in,          ///< An input, a weight or optimiser state was non-finite already.
  flushed_to_zero,  ///< Gradients too small for their format.
  update_lost,      ///< An update too small to change a weight.
  rounding,         ///< Rounding that a later op magnifies.
  out_of_order,     ///< A change to gradients that were still scaled.
};

std::string_view name_of(FaultKind kind);

/// The op at which a run went wrong.
struct Fault {
  Site site;
  FaultKind kind = FaultKind::overflow;
  std::vector<TensorFacts> inputs;
  TensorFacts result;
  double limit = 0;  ///< The largest finite value of the result's format.
  /// The same op on the same inputs in fp32, or in fp64 for an fp32 op: at its largest among the
  /// places that went wrong.
  std::optional<double> reference;
  double loss_scale = 1;  ///< What the loss had been multiplied by, if that is known.
  /// The op that made the values finite again, if they never reached the loss or an update.
  std::optional<Site> swallowed_by;
  /// The later op at which the harm showed, for a mask or for rounding.
  std::optional<Site> showed_at;
  /// The share of values that were flushed or not updated, or the gradients' error by rounding.
  double share = 0;
};

/// A few lines: the place, the inputs beside the format's limit, and what fp32 gives.
std::string describe(const Fault& fault);

/// The user's line and what happened there, in fewer lines than `describe` takes.
std::string summarize(const Fault& fault);

/// "step 3, backward, features.0, aten::mm"
std::string describe(const Site& site);

/// "train.py:19: WHAT", that line's code, and the module, op and step. It has no final line end.
std::string located(const Site& site, std::string_view what, std::string_view op);

}  // namespace amp_regress
