// Highway compiles this file once for each target, and the compiler vectorises its plain loops.
#include "harness/arithmetic/scans.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "harness/arithmetic/scans.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace amp_regress::HWY_NAMESPACE {
namespace {

template <typename Bits>
HWY_INLINE Bits bits_at(const void* data, std::int64_t index) {
  Bits bits = 0;
  std::memcpy(&bits, static_cast<const Bits*>(data) + index, sizeof bits);
  return bits;
}

template <typename Bits>
std::array<std::int32_t, 2> ends_of(const void* data, std::int64_t count) {
  Bits lowest = std::numeric_limits<Bits>::max();
  Bits highest = std::numeric_limits<Bits>::min();
  for (std::int64_t i = 0; i < count; ++i) {
    const Bits key = ordered(bits_at<Bits>(data, i));
    lowest = std::min(lowest, key);
    highest = std::max(highest, key);
  }
  return {lowest, highest};
}

std::array<std::int32_t, 2> ends(Elements values, std::int64_t count) {
  if (is_fp8(values.storage)) return ends_of<std::int8_t>(values.data, count);
  return values.storage == Format::fp32 ? ends_of<std::int32_t>(values.data, count)
                                        : ends_of<std::int16_t>(values.data, count);
}

// The sums are kept apart by lane, so that they have the same bits on every target.
template <typename Bits>
std::array<double, 2> squares_of(const void* data, const float* exact, std::int64_t count) {
  constexpr std::int64_t width = 32;
  std::array<double, width> errors{};
  std::array<double, width> sizes{};
  const auto add = [&](std::int64_t start, std::int64_t lanes) HWY_ATTR {
    for (std::int64_t lane = 0; lane < lanes; ++lane) {
      const auto bits = static_cast<std::uint32_t>(bits_at<Bits>(data, start + lane));
      const double size = exact[start + lane];
      const double error = std::bit_cast<float>(bits << (32 - 8 * sizeof(Bits))) - size;
      errors[lane] += error * error;
      sizes[lane] += size * size;
    }
  };
  const std::int64_t whole = count - count % width;
  for (std::int64_t start = 0; start < whole; start += width) add(start, width);
  add(whole, count - whole);
  return {std::reduce(errors.begin(), errors.end()), std::reduce(sizes.begin(), sizes.end())};
}

std::array<double, 2> squares(Elements values, const float* exact, std::int64_t count) {
  return values.storage == Format::bf16 ? squares_of<std::uint16_t>(values.data, exact, count)
                                        : squares_of<std::uint32_t>(values.data, exact, count);
}

}  // namespace
}  // namespace amp_regress::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amp_regress {

HWY_EXPORT(ends);
HWY_EXPORT(squares);

std::array<std::int32_t, 2> ordered_ends(Elements values, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(ends)(values, count);
}

std::array<double, 2> gap_squares(Elements values, const float* exact, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(squares)(values, exact, count);
}

}  // namespace amp_regress
#endif
