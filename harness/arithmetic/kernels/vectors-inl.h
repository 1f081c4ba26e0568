// The vector types, and the few operations for which Highway has no form as cheap as the CPU's.

// Loops over registers must unroll, or their arrays go to memory.
#undef AMP_REGRESS_UNROLL
#ifdef __SANITIZE_ADDRESS__
#define AMP_REGRESS_UNROLL  // With a check on every access, unrolled loops take minutes to compile.
#else
#define AMP_REGRESS_UNROLL _Pragma("GCC unroll 32")
#endif

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<double> kF64;
constexpr hn::ScalableTag<std::int32_t> kI32;
constexpr hn::ScalableTag<std::uint32_t> kU32;
constexpr hn::ScalableTag<std::uint8_t> kU8;

using Floats = hn::Vec<hn::ScalableTag<float>>;
using Doubles = hn::Vec<hn::ScalableTag<double>>;
using Ints = hn::Vec<hn::ScalableTag<std::int32_t>>;
using Bytes = hn::Vec<hn::ScalableTag<std::uint8_t>>;

constexpr Index kLanes = sizeof(Floats) / sizeof(float);
constexpr Index kPanelWidth = kPanelVectors * kLanes;
constexpr bool kHas32Registers = HWY_TARGET <= HWY_AVX3;

constexpr int kFractionBits = 23;
constexpr int kBias = 127;
constexpr std::int32_t kExponentMask = 0x7f800000;

/// One vector for each of some rows and columns of a tile.
template <typename Vector, Index kRows, Index kVectors>
using Registers = std::array<std::array<Vector, kVectors>, kRows>;

HWY_INLINE Ints bits_of(Floats values) { return hn::BitCast(kI32, values); }
HWY_INLINE Floats from_bits(Ints bits) { return hn::BitCast(kF32, bits); }

/// Toward zero. Highway's ConvertTo spends more operations on saturating.
HWY_INLINE Ints truncate(Floats values) {
#if HWY_TARGET <= HWY_AVX3
  return Ints{_mm512_cvttps_epi32(values.raw)};
#else
  return Ints{_mm256_cvttps_epi32(values.raw)};
#endif
}

/// Has a value computed by this point. Left alone, GCC puts off a run of integer additions to its
/// end, and spills their operands.
template <typename Vector>
HWY_INLINE Vector pinned(Vector vector) {
  auto raw = vector.raw;
  asm volatile("" : "+v"(raw));
  return Vector{raw};
}

/// Unspecified for a NaN.
HWY_INLINE Floats larger_magnitude(Floats a, Floats b) {
#if HWY_TARGET <= HWY_AVX3
  constexpr int kLargerWithoutSign = 0b1011;
  return Floats{_mm512_range_ps(a.raw, b.raw, kLargerWithoutSign)};
#else
  return hn::Max(hn::Abs(a), hn::Abs(b));
#endif
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> round_to_fp16(Tag tag, hn::Vec<Tag> values) {
  return hn::PromoteTo(tag, hn::DemoteTo(hn::Rebind<hwy::float16_t, Tag>(), values));
}

template <Index kRows, Index kVectors>
HWY_INLINE Registers<Floats, kRows, kVectors> load_sums(const float* from) {
  Registers<Floats, kRows, kVectors> sums;
  AMP_REGRESS_UNROLL for (Index r = 0; r < kRows; ++r) {
    AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::Load(kF32, from + (r * kSumStride) + (v * kLanes));
    }
  }
  return sums;
}

template <Index kRows, Index kVectors>
HWY_INLINE void store_sums(const Registers<Floats, kRows, kVectors>& sums, float* to) {
  AMP_REGRESS_UNROLL for (Index r = 0; r < kRows; ++r) {
    AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
      hn::Store(sums[r][v], kF32, to + (r * kSumStride) + (v * kLanes));
    }
  }
}

/// The part of a tile that a chain keeps in registers.
struct Part {
  const float* a;
  const float* b;
  float* sums;
  Index depth;
};

HWY_INLINE Part part_of(const Tile& tile, Index row, Index vector) {
  return {.a = tile.strip.values + (row * kDepth),
          .b = tile.panel.values + (vector * kLanes),
          .sums = tile.sums + (row * kSumStride) + (vector * kLanes),
          .depth = tile.depth};
}

/// Covers a tile with calls of `Chain::run<rows, vectors>`, as large as it allows.
template <typename Chain, Index kVectors = Chain::kMaxVectors>
void cover(const Tile& tile, Index vector = 0) {
  for (; vector + kVectors <= tile.vectors; vector += kVectors) {
    Index row = 0;
    for (; row + Chain::kMaxRows <= tile.rows; row += Chain::kMaxRows) {
      Chain::template run<Chain::kMaxRows, kVectors>(part_of(tile, row, vector));
    }
    for (; row < tile.rows; row += 2) Chain::template run<2, kVectors>(part_of(tile, row, vector));
  }
  if constexpr (kVectors > 1) cover<Chain, kVectors / 2>(tile, vector);
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
