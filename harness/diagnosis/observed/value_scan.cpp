// Floating-point values are compared as integers, which the compiler vectorises for every format.
#include "harness/diagnosis/observed/value_scan.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <mutex>
#include <type_traits>

#include "harness/arithmetic/scans.h"
#include "harness/arithmetic/threads.h"

namespace amp_regress {
namespace {

template <typename Bits>
Bits key_at(const void* data, std::int64_t index) {
  Bits bits = 0;
  std::memcpy(&bits, static_cast<const Bits*>(data) + index, sizeof bits);
  return ordered(bits);
}

// Of a piece that stays in the cache for a second pass. The ends are keys of finite values.
template <typename Bits>
struct Piece {
  static constexpr std::int64_t size = 1 << 14;

  Bits lowest;
  Bits highest;
  std::int16_t positive_infinities = 0;
  std::int16_t negative_infinities = 0;
  std::int16_t nans = 0;
};

template <typename Bits>
Piece<Bits> scan_piece(Elements values, std::int64_t first, std::int64_t end, Bits infinity) {
  const void* const data = values.data;
  const auto minus_infinity = static_cast<Bits>(~infinity);
  const auto [least, greatest] =
      ordered_ends({static_cast<const Bits*>(data) + first, values.storage}, end - first);
  if (least > minus_infinity && greatest < infinity) {
    return {static_cast<Bits>(least), static_cast<Bits>(greatest)};
  }

  // This loop has no branch, and its counts are as wide as its values, so it is vectorised too.
  using Count = std::conditional_t<sizeof(Bits) == 1, std::int16_t, Bits>;
  Count finite = 0;
  Count positive = 0;
  Count negative = 0;
  Bits lowest = infinity;
  Bits highest = minus_infinity;
  for (std::int64_t i = first; i < end; ++i) {
    const Bits key = key_at<Bits>(data, i);
    const auto if_finite = static_cast<Bits>(-Bits{key > minus_infinity} & -Bits{key < infinity});
    lowest = std::min(lowest, static_cast<Bits>((key & if_finite) | (infinity & ~if_finite)));
    highest =
        std::max(highest, static_cast<Bits>((key & if_finite) | (minus_infinity & ~if_finite)));
    finite -= if_finite;
    positive += Count{key == infinity};
    negative += Count{key == minus_infinity};
  }
  return {lowest, highest, static_cast<std::int16_t>(positive), static_cast<std::int16_t>(negative),
          static_cast<std::int16_t>(end - first - finite - positive - negative)};
}

template <typename Bits, typename Decode>
ValueRange scan(Elements values, std::int64_t count, Bits infinity, Decode value_of) {
  constexpr std::int64_t size = Piece<Bits>::size;
  constexpr double multiply_adds_per_value = 4;
  ValueRange range{.count = count};
  Bits lowest = infinity;
  auto highest = static_cast<Bits>(~infinity);
  std::mutex mutex;
  const auto add_piece = [&](std::int64_t i) {
    const Piece<Bits> piece =
        scan_piece(values, i * size, std::min((i + 1) * size, count), infinity);
    const std::scoped_lock lock(mutex);
    lowest = std::min(lowest, piece.lowest);
    highest = std::max(highest, piece.highest);
    range.positive_infinities += piece.positive_infinities;
    range.negative_infinities += piece.negative_infinities;
    range.nans += piece.nans;
  };
  share_out((count + size - 1) / size,
            threads_for(multiply_adds_per_value * static_cast<double>(count)), std::ref(add_piece));
  if (lowest <= highest) {
    range.lowest = value_of(ordered(lowest));
    range.highest = value_of(ordered(highest));
  }
  return range;
}

ValueRange scan_fp8(Elements values, std::int64_t count) {
  // e4m3 has no infinities, so the pattern after its largest value is NaN.
  const bool is_e4m3 = values.storage == Format::e4m3;
  ValueRange range = scan<std::int8_t>(values, count, is_e4m3 ? 0x7f : 0x7c, [&](std::int8_t bits) {
    return decode(values.storage, static_cast<std::uint8_t>(bits));
  });
  if (is_e4m3) {
    range.nans = range.nonfinite();
    range.positive_infinities = range.negative_infinities = 0;
  }
  return range;
}

}  // namespace

ValueRange scan_values(Elements values, std::int64_t count) {
  if (is_fp8(values.storage)) return scan_fp8(values, count);
  if (values.storage == Format::fp32) {
    return scan<std::int32_t>(values, count, 0x7f800000,
                              [](std::int32_t bits) { return std::bit_cast<float>(bits); });
  }
  const std::int16_t infinity = values.storage == Format::fp16 ? 0x7c00 : 0x7f80;
  return scan(values, count, infinity, [&](std::int16_t bits) {
    return decode(values.storage, static_cast<std::uint16_t>(bits));
  });
}

}  // namespace amp_regress
