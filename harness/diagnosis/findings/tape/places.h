// Which of a tensor's values are sampled. Tensors of one shape are sampled at the same places.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace amp_regress {

/// Within a row, the places come in runs of this many neighbours.
inline constexpr std::size_t run_length = 8;

/// Up to 256 places, row by row. A small tensor is taken whole.
struct Places {
  std::vector<std::int64_t> offsets;
  std::size_t row_length = 1;
};

/// The rows lie along the last axis with more than one value.
Places places_in(std::span<const std::int64_t> sizes, std::span<const std::int64_t> strides);

}  // namespace amp_regress
