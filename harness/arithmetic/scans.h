// The loops through which every value of a watched run passes.
#pragma once

#include <array>
#include <cstdint>

#include "harness/arithmetic/matmul.h"

namespace amp_regress {

/// Maps a value's bits to an integer that sorts like the value, with NaNs beyond the infinities,
/// and back.
template <typename Bits>
constexpr Bits ordered(Bits bits) {
  constexpr auto all_but_sign = static_cast<Bits>(~(1ULL << (8 * sizeof(Bits) - 1)));
  return static_cast<Bits>(bits < 0 ? bits ^ all_but_sign : bits);
}

/// The least and the greatest of `ordered`, over at least one consecutive value.
std::array<std::int32_t, 2> ordered_ends(Elements values, std::int64_t count);

/// The sums of squares of `values - exact` and of `exact`. `values` are in bf16 or fp32.
std::array<double, 2> gap_squares(Elements values, const float* exact, std::int64_t count);

}  // namespace amp_regress
