// Tensor Core blocks with fp32 sums, in 32-bit lanes. A product of 11-bit significands is exact in
// a float, so a term costs four operations: multiply, scale by 2^(F-E), truncate to an integer,
// add. That is exact while E stays in the lean range; tensor_core-inl.h sees to it.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

// With F at most 25, 2^(E-F) is normal down to here.
constexpr int kLowestLean = -101;
constexpr int kMaxLeanFractionBits = 25;
// From here, kDepth products and a running sum cannot add up to 2^128.
constexpr int kHighestLean = 116;

// Only a block of sixteen can overflow 32 bits, and by less than its running sum's 2^26. So a
// total that wrapped around has at least this magnitude.
constexpr float kMayHaveWrapped = 0x1p31F - 0x1p27F;

constexpr Index kLeanRows = kHas32Registers ? 2 : 1;

/// The largest product's exponent in one block, for four vectors of sums. It is at least
/// `kLowestLean`. With `kWatchful`, it is one more than that wherever some product is not zero.
template <bool kWatchful>
struct LargestProduct {
  static constexpr std::uint8_t kFarthest = (2 * kHighestFactor) - kLowestLean;

  HWY_INLINE void reset() { nearest = hn::Set(kU8, kFarthest); }

  HWY_INLINE void add(std::uint32_t left_word, const std::uint32_t* right_words) {
    const Bytes left = hn::BitCast(kU8, hn::Set(kU32, left_word));
    const Bytes right = hn::BitCast(kU8, hn::Load(kU32, right_words));
    nearest = pinned(hn::Min(nearest, hn::SaturatedAdd(left, right)));
    if constexpr (kWatchful) {
      // Below kFarthest unless a factor is zero, and never below the true distance.
      const Bytes floor = hn::Max(hn::Max(left, hn::Set(kU8, kFarthest - 1)), right);
      nearest = pinned(hn::Min(nearest, floor));
    }
  }

  [[nodiscard]] HWY_INLINE Ints biased() const {
    static_assert((2 * kHighestFactor) + kBias == 255, "so inverting a distance biases it");
    return hn::Not(hn::BitCast(kI32, nearest));
  }

  Bytes nearest;
};

/// Starts a block of one sum: returns 2^(F-E). `scaling` less the bits of 2^E gives its bits.
template <bool kWatchful>
HWY_INLINE Floats scale_for(Floats sum, Floats largest_product, Ints scaling, Floats& peak) {
  const Ints power =
      hn::And(bits_of(larger_magnitude(sum, largest_product)), hn::Set(kI32, kExponentMask));
  if constexpr (kWatchful) {
    const auto too_low = hn::Eq(power, hn::Set(kI32, (kLowestLean + 1 + kBias) << kFractionBits));
    peak = hn::IfThenElse(hn::RebindMask(kF32, too_low), hn::Set(kF32, kMayHaveWrapped), peak);
  }
  return from_bits(hn::Sub(scaling, power));
}

/// Calls `body(row, vector)` for each register.
template <Index kVectors, typename Body>
HWY_INLINE void for_each_lean_sum(const Body& body) {
  AMP_REGRESS_UNROLL for (Index r = 0; r < kLeanRows; ++r) {
    AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) body(r, v);
  }
}

/// Needs the truncating mode. Writes the new sums of `kLeanRows` rows to `results`, with a NaN for
/// each that it cannot vouch for: a total may have wrapped around, or, with `kWatchful`, E may have
/// been below the lean range. While E is in it, a product that underflows would be truncated to
/// zero anyway.
template <Index kBlockSize, Index kVectors, bool kWatchful>
HWY_NOINLINE HWY_FLATTEN void lean_rows(const Tile& tile, Index row, int fraction_bits,
                                        float* results) {
  const Ints scaling = hn::ShiftLeft<kFractionBits>(hn::Set(kI32, (2 * kBias) + fraction_bits));
  const float* a = tile.strip.values + (row * kDepth);
  const float* b = tile.panel.values;
  const std::uint32_t* a_exponents = tile.strip.exponents + (row * kDepth);
  const std::uint32_t* b_exponents = tile.panel.exponents;
  std::array<LargestProduct<kWatchful>, kLeanRows> largest;
  const auto add_exponents = [&](Index k) HWY_ATTR {
    AMP_REGRESS_UNROLL for (Index r = 0; r < kLeanRows; ++r) {
      if (k == 0) largest[r].reset();
      largest[r].add(a_exponents[(r * kDepth) + k], b_exponents + (k * kLanes));
    }
  };
  AMP_REGRESS_UNROLL for (Index k = 0; k < kBlockSize; ++k) add_exponents(k);

  auto sums = load_sums<kLeanRows, kVectors>(tile.sums + (row * kSumStride));
  Registers<Floats, kLeanRows, kVectors> peaks{};
  for (const float* const end = a + tile.depth; a != end;) {
    Registers<Floats, kLeanRows, kVectors> scales;
    Registers<Ints, kLeanRows, kVectors> totals;
    for_each_lean_sum<kVectors>([&](Index r, Index v) HWY_ATTR {
      scales[r][v] = scale_for<kWatchful>(sums[r][v], to_exponent_field(largest[r].biased(), v),
                                          scaling, peaks[r][v]);
      totals[r][v] = truncate(hn::Mul(sums[r][v], scales[r][v]));
    });

    // The next block's exponents ride along, because only one port takes these byte operations.
    // After the last block they come from the slack behind the buffers, and go unused.
    a_exponents += kBlockSize;
    b_exponents += kBlockSize * kLanes;
    AMP_REGRESS_UNROLL for (Index k = 0; k < kBlockSize; ++k) {
      add_exponents(k);
      for_each_lean_sum<kVectors>([&](Index r, Index v) HWY_ATTR {
        const Floats product = hn::Mul(hn::Set(kF32, a[(r * kDepth) + k]),
                                       hn::Load(kF32, b + (k * kPanelWidth) + (v * kLanes)));
        totals[r][v] = pinned(hn::Add(totals[r][v], truncate(hn::Mul(product, scales[r][v]))));
      });
    }
    a += kBlockSize;
    b += kBlockSize * kPanelWidth;

    for_each_lean_sum<kVectors>([&](Index r, Index v) HWY_ATTR {
      const Floats total = hn::ConvertTo(kF32, totals[r][v]);
      if constexpr (kBlockSize == 16) peaks[r][v] = larger_magnitude(peaks[r][v], total);
      const Ints unit = hn::Sub(hn::Set(kI32, (2 * kBias) << kFractionBits), bits_of(scales[r][v]));
      sums[r][v] = hn::Mul(total, from_bits(unit));
    });
  }
  if constexpr (kBlockSize == 16 || kWatchful) {
    for_each_lean_sum<kVectors>([&](Index r, Index v) HWY_ATTR {
      const auto doubtful = hn::Ge(peaks[r][v], hn::Set(kF32, kMayHaveWrapped));
      sums[r][v] = hn::Or(sums[r][v], hn::VecFromMask(kF32, doubtful));
    });
  }
  store_sums<kLeanRows, kVectors>(sums, results + (row * kSumStride));
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
