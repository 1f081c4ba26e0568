// How close a run came to overflow.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "harness/diagnosis/observed/fault.h"

namespace amp_regress {

/// How close one op of one module came to overflow, in the step where it came closest.
struct Margin {
  Site site;
  std::string dtype;
  double largest = 0;
  /// log2(limit / largest). A dynamic loss scale is divided out of a backward op's values first,
  /// since the scaler would back off; a fixed one is not.
  double bits = 0;
};

/// The least of one module's margins in one pass.
struct ModuleMargin {
  std::string module;
  bool is_backward = false;
  bool is_fp16 = false;
  double bits = 0;
};

inline constexpr double ample_bits = std::numeric_limits<double>::infinity();

/// The least headroom over some consecutive steps, in bits.
struct Period {
  int first_step = 0;
  int steps = 0;
  double forward_bits = ample_bits;
  double backward_bits = ample_bits;
};

struct Headroom {
  std::vector<Margin> closest;  ///< Least first; at most ten.
  /// Of the non-zero gradient values in the steps that were sampled, the share that fp16 flushed to
  /// zero. Empty where no backward op gave fp16 values.
  std::optional<double> underflow_share;
  std::vector<Period> periods;          ///< At most twenty: they lengthen as the run does.
  std::vector<ModuleMargin> by_module;  ///< In order of first call.
};

std::string describe(const Headroom& headroom);

/// A line on the op that is closest to overflow; empty unless it is fp16, where that matters.
std::string summarize(const Headroom& headroom);

}  // namespace amp_regress
