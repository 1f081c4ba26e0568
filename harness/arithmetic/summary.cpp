#include "harness/arithmetic/summary.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>

#include "harness/arithmetic/float_mode.h"
#include "harness/arithmetic/kernels/kernels.h"

namespace amp_regress {
namespace {

// Small enough to be hashed from the first-level cache. Digests depend on it.
constexpr Index kChunk = 2048;

}  // namespace

Summary summarize(std::span<const float> values) {
  const FloatMode mode(FloatMode::Kind::standard);
  const Kernels& vector = kernels();
  SummaryLanes lanes;
  Summary summary;
  alignas(64) std::array<std::uint32_t, kChunk> bits;
  for (Index first = 0; first < std::ssize(values); first += kChunk) {
    const Index count = std::min(kChunk, std::ssize(values) - first);
    const Index whole = count - (count % kSummaryLanes);
    vector.summarize(&values[first], whole, lanes, bits.data());
    if (whole < count) {
      std::array<float, kSummaryLanes> padded{};
      std::copy_n(&values[first + whole], count - whole, padded.begin());
      vector.summarize(padded.data(), kSummaryLanes, lanes, &bits[whole]);
    }
    // Chaining through the seed would make XXH3 derive a new secret for every chunk.
    const std::array<std::uint64_t, 2> link{
        summary.digest, XXH3_64bits(bits.data(), static_cast<std::size_t>(count) * sizeof(float))};
    summary.digest = XXH3_64bits(link.data(), sizeof(link));
  }
  for (const double squares : lanes.squares) summary.sum_of_squares += squares;
  summary.largest = std::bit_cast<float>(lanes.largest_bits);
  if (std::isnan(summary.largest)) {
    // Which NaN an addition passes on depends on the order of its operands.
    summary.largest = std::numeric_limits<float>::quiet_NaN();
    summary.sum_of_squares = std::numeric_limits<double>::quiet_NaN();
  }
  return summary;
}

}  // namespace amp_regress
