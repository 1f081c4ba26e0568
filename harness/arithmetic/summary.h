#pragma once

#include <cstdint>
#include <span>

namespace amp_regress {

/// What a trace keeps of a tensor. The same on every CPU and at every vector width.
struct Summary {
  double sum_of_squares = 0;  ///< Finite exactly when every value is.
  float largest = 0;          ///< The largest magnitude; NaN if any value is.
  std::uint64_t digest = 0;   ///< Of the bits, in order. All NaNs count alike, and both zeros.
};

Summary summarize(std::span<const float> values);

}  // namespace amp_regress
