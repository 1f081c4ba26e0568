#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <deque>
#include <functional>
#include <vector>

#include "harness/diagnosis/findings/tape/readings.h"

namespace amp_regress {

/// Whether a measurement leaves out masks, and values that are not finite. A tensor that is below
/// `least_mask_size` throughout, as long sums of log-probabilities are, has no mask.
enum class Masks : bool { count, leave_out };

/// How far a tensor is from its twin. Both are mean squares.
struct Gap {
  std::array<float, 2> roots{};

  [[nodiscard]] double error() const { return static_cast<double>(roots[0]) * roots[0]; }
  [[nodiscard]] double size() const { return static_cast<double>(roots[1]) * roots[1]; }
};

/// Measures whole tensors on their own device, and never waits for a GPU. So a Gap may only be
/// looked at in the next callback that is given to `then`.
class Meter {
 public:
  explicit Meter(Readings& readings) : readings_(readings) {}

  const Gap* gap(const at::Tensor& values, const at::Tensor& exact, Masks masks);

  /// The same, after each line along `axis` has had its mean taken away. Masks are left out.
  const Gap* gap_in_variation(const at::Tensor& values, const at::Tensor& exact, std::int64_t axis);

  /// Its error is the share of `flags` that are true, and its size is 1.
  const Gap* share_of(const at::Tensor& flags);

  /// Callbacks run in the order in which they were given: at once, or in `settle`.
  void then(std::function<void()> callback);

  /// Call each time that the readings have been read.
  void settle();

 private:
  Readings& readings_;
  std::deque<Gap> gaps_;
  std::vector<std::function<void()>> callbacks_;
  bool is_waiting_ = false;
};

}  // namespace amp_regress
