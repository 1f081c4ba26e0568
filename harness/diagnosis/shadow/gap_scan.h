#pragma once

#include <array>
#include <span>

namespace amp_regress {

/// Whether a measurement leaves out masks, and values that are not finite. A tensor that is below
/// `least_mask_size` throughout, as long sums of log-probabilities are, has no mask.
enum class Masks : bool { count, leave_out };

/// The root mean squares of `values - exact` and of `exact`, in one pass.
std::array<float, 2> scan_gap(std::span<const float> values, std::span<const float> exact,
                              Masks masks);

}  // namespace amp_regress
