// Which values are masks, such as the -1e4 that attention adds to the scores of padding.
#pragma once

#include <cmath>

namespace amp_regress {

/// The smallest usual mask is -10,000, and scores may have been added to it.
inline constexpr double least_mask_size = 5000;

/// For statistics, which leave masks out. To take an activation for one only costs a sample.
inline bool is_masked(double value) { return !(value > -least_mask_size) || !std::isfinite(value); }

/// For excusing an overflow, where a mistake would hide a fault. An activation can reach -70,000,
/// but neither -1e9 nor exactly fp16's lowest value.
inline bool is_surely_mask(double value) { return value <= -1e9 || value == -65504; }

}  // namespace amp_regress
