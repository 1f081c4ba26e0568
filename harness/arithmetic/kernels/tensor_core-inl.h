// Chooses, tile by tile, the fastest Tensor Core kernel that is exact for the values at hand.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

using LeanRows = void (*)(const Tile&, Index, int, float*);

template <Index kBlockSize, bool kWatchful>
constexpr std::array<LeanRows, kPanelVectors> kLeanByVectors{
    lean_rows<kBlockSize, 1, kWatchful>, lean_rows<kBlockSize, 2, kWatchful>,
    lean_rows<kBlockSize, 3, kWatchful>, lean_rows<kBlockSize, 4, kWatchful>};

/// Null for an arithmetic that the lean kernel does not model.
template <bool kWatchful>
LeanRows find_lean_rows(const Arithmetic& arithmetic, Index vectors) {
  if (arithmetic.input == Format::fp32 || arithmetic.accumulator != Format::fp32 ||
      arithmetic.lowest_exponent > kLowestLean || arithmetic.fraction_bits < kFractionBits ||
      arithmetic.fraction_bits > kMaxLeanFractionBits) {
    return nullptr;
  }
  switch (arithmetic.block_size) {
    case 4:
      return kLeanByVectors<4, kWatchful>[vectors - 1];
    case 8:
      return kLeanByVectors<8, kWatchful>[vectors - 1];
    case 16:
      return kLeanByVectors<16, kWatchful>[vectors - 1];
    default:
      return nullptr;
  }
}

struct SumScan {
  bool lean = true;  ///< Every finite sum is zero, or has its exponent in the lean range.
  bool finite = true;
};

SumScan scan_sums(const Tile& tile) {
  constexpr std::int32_t kLowest = (kLowestLean + kBias) << kFractionBits;
  constexpr std::int32_t kHighest = (kHighestLean + kBias) << kFractionBits;
  auto outside = hn::FirstN(kI32, 0);
  Ints highest = hn::Zero(kI32);
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index v = 0; v < tile.vectors; ++v) {
      const Ints bits =
          bits_of(hn::Abs(hn::Load(kF32, tile.sums + (row * kSumStride) + (v * kLanes))));
      const auto tiny = hn::And(hn::Gt(bits, hn::Zero(kI32)), hn::Lt(bits, hn::Set(kI32, kLowest)));
      const auto huge = hn::And(hn::Gt(bits, hn::Set(kI32, kHighest)),
                                hn::Lt(bits, hn::Set(kI32, kExponentMask)));
      outside = hn::Or(outside, hn::Or(tiny, huge));
      highest = hn::Max(highest, bits);
    }
  }
  return {.lean = hn::AllFalse(kI32, outside),
          .finite = hn::AllTrue(kI32, hn::Lt(highest, hn::Set(kI32, kExponentMask)))};
}

void copy_sums(const Tile& tile, const float* from, float* to) {
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index at = row * kSumStride; at < (row * kSumStride) + (tile.vectors * kLanes);
         at += kLanes) {
      hn::Store(hn::Load(kF32, from + at), kF32, to + at);
    }
  }
}

/// Nothing finite overflows in the lean range, so a plain chain reaches the same infinities and
/// NaNs as the blocks do, at a fifth of their cost. This puts them into `results`, and returns
/// false if the lean kernel could not vouch for a sum that should be finite.
bool settle_nonfinite(const Tile& tile, float* results) {
  alignas(Floats) std::array<float, kStripRows * kSumStride> chained;
  copy_sums(tile, tile.sums, chained.data());
  Tile chain = tile;
  chain.sums = chained.data();
  fp32_chain(chain);
  for (Index row = 0; row < tile.rows; ++row) {
    for (Index at = row * kSumStride; at < (row * kSumStride) + (tile.vectors * kLanes);
         at += kLanes) {
      const Floats plain = hn::Load(kF32, &chained[at]);
      const Floats lean = hn::Load(kF32, results + at);
      const auto finite = hn::IsFinite(plain);
      if (!hn::AllFalse(kF32, hn::And(finite, hn::IsNaN(lean)))) return false;
      hn::Store(hn::IfThenElse(finite, lean, plain), kF32, results + at);
    }
  }
  return true;
}

/// Returns false, with the sums as they were, for a tile that needs the wide kernel.
bool try_lean_blocks(const Arithmetic& arithmetic, const Tile& tile) {
  const ExponentRange& a = tile.strip.range;
  const ExponentRange& b = tile.panel.range;
  if (std::max(a.highest, b.highest) > kHighestFactor || a.highest + b.highest > kHighestLean) {
    return false;
  }
  const bool may_underflow = a.lowest + b.lowest < kLowestLean;
  const LeanRows run = may_underflow ? find_lean_rows<true>(arithmetic, tile.vectors)
                                     : find_lean_rows<false>(arithmetic, tile.vectors);
  if (run == nullptr) return false;
  const SumScan before = scan_sums(tile);
  if (!before.lean) return false;

  alignas(Floats) std::array<float, kStripRows * kSumStride> results;
  {
    const FloatMode mode(FloatMode::Kind::truncating);
    for (Index row = 0; row < tile.rows; row += kLeanRows) {
      run(tile, row, arithmetic.fraction_bits, results.data());
    }
  }
  if (!before.finite || !a.finite || !b.finite) {
    if (!settle_nonfinite(tile, results.data())) return false;
  } else if (may_underflow || arithmetic.block_size == 16) {
    Tile after = tile;
    after.sums = results.data();
    if (!scan_sums(after).finite) return false;
  }
  copy_sums(tile, results.data(), tile.sums);
  return true;
}

void tensor_core_blocks(const Arithmetic& arithmetic, const Tile& tile) {
  if (!try_lean_blocks(arithmetic, tile)) wide_blocks(arithmetic, tile);
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
