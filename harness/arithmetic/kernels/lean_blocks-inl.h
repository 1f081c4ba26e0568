// Tensor Core blocks with fp32 sums, in 32-bit lanes. A product of 11-bit significands is exact in
// a float, so a term costs four operations: multiply, scale by 2^(F-E), truncate to an integer,
// add. E comes from exponents packed as bytes, at two operations for every four vectors.
//
// That is exact while no product, scale or sum leaves fp32's normal range. `try_lean_blocks` proves
// so from the ranges of the strip, the panel and the running sums, or declines the tile.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::HWY_NAMESPACE {
namespace {

// An exponent is packed as its distance below kHighestFactor, and a zero as kNoExponent. The
// saturating sum of two such bytes is then the distance for their product, or again kNoExponent.
constexpr int kHighestFactor = 64;
constexpr int kNoExponent = 255;

// With F at most 25, 2^(E-F) is normal down to here.
constexpr int kLowestLean = -101;
// From here, kDepth products and a running sum cannot add up to 2^128.
constexpr int kHighestLean = 116;
constexpr int kMaxLeanFractionBits = 25;

/// Packs exponents, and notes their range.
class ExponentScan {
 public:
  explicit ExponentScan(Format format)
      : subnormal_(hn::Set(kI32, kHighestFactor - limits_of(format).min_exponent)) {}

  /// Infinities and NaNs pack as zeros do: a second pass settles the sums that they reach.
  HWY_INLINE Ints pack(Floats values) {
    const Ints field = hn::ShiftRight<kFractionBits>(bits_of(hn::Abs(values)));
    const Ints distance =
        hn::Min(hn::Sub(hn::Set(kI32, kHighestFactor + kBias), field), subnormal_);
    const auto ordinary = hn::AndNot(hn::RebindMask(kI32, hn::Eq(values, hn::Zero(kF32))),
                                     hn::Lt(field, hn::Set(kI32, 255)));
    const Ints packed = hn::IfThenElse(ordinary, distance, hn::Set(kI32, kNoExponent));
    nearest_ = hn::Min(nearest_, packed);
    farthest_ = hn::Max(farthest_, hn::IfThenElseZero(ordinary, distance));
    highest_field_ = hn::Max(highest_field_, field);
    return packed;
  }

  [[nodiscard]] ExponentRange range() const {
    return {.lowest = kHighestFactor - hn::GetLane(hn::MaxOfLanes(kI32, farthest_)),
            .highest = kHighestFactor - hn::GetLane(hn::MinOfLanes(kI32, nearest_)),
            .finite = hn::AllTrue(kI32, hn::Lt(highest_field_, hn::Set(kI32, 255)))};
  }

 private:
  Ints subnormal_;
  Ints nearest_ = hn::Set(kI32, kNoExponent);
  Ints farthest_ = hn::Zero(kI32);
  Ints highest_field_ = hn::Zero(kI32);
};

/// Repeats each exponent in all four bytes of a word, because words broadcast for free.
void measure_strip(Format format, Index rows, Index depth, Packed& strip) {
  ExponentScan scan(format);
  const float* const values = strip.values;
  std::uint32_t* const exponents = strip.exponents;
  for (Index row = 0; row < rows; ++row) {
    for (Index at = row * kDepth; at < (row * kDepth) + depth; at += kLanes) {
      const Ints once = scan.pack(hn::Load(kF32, values + at));
      const Ints twice = hn::Or(once, hn::ShiftLeft<8>(once));
      hn::Store(hn::BitCast(kU32, hn::Or(twice, hn::ShiftLeft<16>(twice))), kU32, exponents + at);
    }
  }
  strip.range = scan.range();
}

/// Byte `v` of each word belongs to vector `v`, so a shift puts it in a float's exponent field.
void measure_panel(Format format, Index vectors, Index depth, Packed& panel) {
  ExponentScan scan(format);
  const float* const values = panel.values;
  std::uint32_t* const exponents = panel.exponents;
  for (Index k = 0; k < depth; ++k) {
    Ints words = hn::Zero(kI32);
    for (Index v = vectors - 1; v >= 0; --v) {
      const Floats vector = hn::Load(kF32, values + (k * kPanelWidth) + (v * kLanes));
      words = hn::Or(hn::ShiftLeft<8>(words), scan.pack(vector));
    }
    hn::Store(hn::BitCast(kU32, words), kU32, exponents + (k * kLanes));
  }
  panel.range = scan.range();
}

/// Byte `vector` of each word as the exponent field of a float whose other bits mean nothing.
HWY_INLINE Floats to_exponent_field(Ints words, Index vector) {
  switch (vector) {
    case 0:
      return from_bits(hn::ShiftLeft<kFractionBits>(words));
    case 1:
      return from_bits(hn::ShiftLeft<kFractionBits - 8>(words));
    case 2:
      return from_bits(hn::ShiftLeft<kFractionBits - 16>(words));
    default:
      return from_bits(hn::ShiftRight<24 - kFractionBits>(words));
  }
}

/// The biased exponent of the largest product of a block, for four vectors of sums.
template <Index kBlockSize>
HWY_INLINE Ints largest_products(const std::uint32_t* left, const std::uint32_t* right) {
  Bytes nearest = hn::Set(kU8, (2 * kHighestFactor) - kLowestLean);
  AMP_REGRESS_UNROLL for (Index k = 0; k < kBlockSize; ++k) {
    nearest =
        hn::Min(nearest, hn::SaturatedAdd(hn::BitCast(kU8, hn::Set(kU32, left[k])),
                                          hn::BitCast(kU8, hn::Load(kU32, right + (k * kLanes)))));
  }
  static_assert((2 * kHighestFactor) + kBias == 255, "so inverting a distance biases it");
  return hn::Not(hn::BitCast(kI32, nearest));
}

// Only a block of sixteen can overflow 32 bits, and by less than its running sum's 2^26. So a
// total that wrapped around has at least this magnitude.
constexpr float kMayHaveWrapped = 0x1p31F - 0x1p27F;

constexpr Index kLeanRows = kHas32Registers ? 2 : 1;

/// Needs the truncating mode. Writes the new sums of `kLeanRows` rows to `results`, with a NaN
/// wherever an integer total may have wrapped around.
template <Index kBlockSize, Index kVectors>
HWY_NOINLINE void lean_rows(const Tile& tile, Index row, int fraction_bits, float* results) {
  // Subtracting the bits of 2^E gives those of 2^(F-E), and likewise for the inverse.
  const Ints scaling = hn::ShiftLeft<kFractionBits>(hn::Set(kI32, (2 * kBias) + fraction_bits));
  const Ints inverting = hn::Set(kI32, (2 * kBias) << kFractionBits);
  const float* a = tile.strip.values + (row * kDepth);
  const float* b = tile.panel.values;
  const std::uint32_t* a_exponents = tile.strip.exponents + (row * kDepth);
  const std::uint32_t* b_exponents = tile.panel.exponents;

  auto sums = load_sums<kLeanRows, kVectors>(tile.sums + (row * kSumStride));
  Registers<Floats, kLeanRows, kVectors> peaks{};
  for (Index first = 0; first < tile.depth; first += kBlockSize) {
    Registers<Floats, kLeanRows, kVectors> scales;
    Registers<Ints, kLeanRows, kVectors> totals;
    AMP_REGRESS_UNROLL for (Index r = 0; r < kLeanRows; ++r) {
      const Ints products = largest_products<kBlockSize>(a_exponents + (r * kDepth) + first,
                                                         b_exponents + (first * kLanes));
      AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
        const Floats largest = larger_magnitude(sums[r][v], to_exponent_field(products, v));
        const Ints power = hn::And(bits_of(largest), hn::Set(kI32, kExponentMask));
        scales[r][v] = from_bits(hn::Sub(scaling, power));
        totals[r][v] = truncate(hn::Mul(sums[r][v], scales[r][v]));
      }
    }
    // Unrolled, this loop makes GCC reorder the additions and run out of registers.
    _Pragma("GCC unroll 1") for (Index k = first; k < first + kBlockSize; ++k) {
      AMP_REGRESS_UNROLL for (Index r = 0; r < kLeanRows; ++r) {
        const Floats left = hn::Set(kF32, a[(r * kDepth) + k]);
        AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
          const Floats product =
              hn::Mul(left, hn::Load(kF32, b + (k * kPanelWidth) + (v * kLanes)));
          totals[r][v] = hn::Add(totals[r][v], truncate(hn::Mul(product, scales[r][v])));
        }
      }
    }
    AMP_REGRESS_UNROLL for (Index r = 0; r < kLeanRows; ++r) {
      AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
        const Floats total = hn::ConvertTo(kF32, totals[r][v]);
        if constexpr (kBlockSize == 16) peaks[r][v] = larger_magnitude(peaks[r][v], total);
        sums[r][v] = hn::Mul(total, from_bits(hn::Sub(inverting, bits_of(scales[r][v]))));
      }
    }
  }
  if constexpr (kBlockSize == 16) {
    AMP_REGRESS_UNROLL for (Index r = 0; r < kLeanRows; ++r) {
      AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
        const auto wrapped = hn::Ge(peaks[r][v], hn::Set(kF32, kMayHaveWrapped));
        sums[r][v] = hn::Or(sums[r][v], hn::VecFromMask(kF32, wrapped));
      }
    }
  }
  store_sums<kLeanRows, kVectors>(sums, results + (row * kSumStride));
}

using LeanRows = void (*)(const Tile&, Index, int, float*);

template <Index kBlockSize>
constexpr std::array<LeanRows, kPanelVectors> kLeanByVectors{
    lean_rows<kBlockSize, 1>, lean_rows<kBlockSize, 2>, lean_rows<kBlockSize, 3>,
    lean_rows<kBlockSize, 4>};

/// Null for an arithmetic that the lean kernel does not model.
LeanRows find_lean_rows(const Arithmetic& arithmetic, Index vectors) {
  if (arithmetic.input == Format::fp32 || arithmetic.accumulator != Format::fp32 ||
      arithmetic.lowest_exponent > kLowestLean || arithmetic.fraction_bits < kFractionBits ||
      arithmetic.fraction_bits > kMaxLeanFractionBits) {
    return nullptr;
  }
  switch (arithmetic.block_size) {
    case 4:
      return kLeanByVectors<4>[vectors - 1];
    case 8:
      return kLeanByVectors<8>[vectors - 1];
    case 16:
      return kLeanByVectors<16>[vectors - 1];
    default:
      return nullptr;
  }
}

bool products_are_lean(const ExponentRange& a, const ExponentRange& b) {
  return std::max(a.highest, b.highest) <= kHighestFactor &&
         a.highest + b.highest <= kHighestLean && a.lowest + b.lowest >= kLowestLean;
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
/// false if a sum that should be finite is marked as wrapped around.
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
  const LeanRows run = find_lean_rows(arithmetic, tile.vectors);
  if (run == nullptr || !products_are_lean(tile.strip.range, tile.panel.range)) return false;
  const SumScan before = scan_sums(tile);
  if (!before.lean) return false;

  alignas(Floats) std::array<float, kStripRows * kSumStride> results;
  {
    const FloatMode mode(FloatMode::Kind::truncating);
    for (Index row = 0; row < tile.rows; row += kLeanRows) {
      run(tile, row, arithmetic.fraction_bits, results.data());
    }
  }
  if (!before.finite || !tile.strip.range.finite || !tile.panel.range.finite) {
    if (!settle_nonfinite(tile, results.data())) return false;
  } else if (arithmetic.block_size == 16) {
    Tile after = tile;
    after.sums = results.data();
    if (!scan_sums(after).finite) return false;
  }
  copy_sums(tile, results.data(), tile.sums);
  return true;
}

}  // namespace
}  // namespace amp_regress::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
