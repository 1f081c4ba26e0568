// The vector part of `summarize`.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

using Words = hn::Vec<hn::ScalableTag<std::uint32_t>>;

HWY_INLINE Words add_to_hash(Words hash, Floats values) {
  // Adding zero turns -0 into +0.
  const Floats canonical = hn::IfThenElse(hn::IsNaN(values), from_bits(hn::Set(kI32, -1)),
                                          hn::Add(values, hn::Zero(kF32)));
  const Words sum =
      hn::Add(hash, hn::Mul(hn::BitCast(kU32, canonical), hn::Set(kU32, kHashInputFactor)));
  return hn::Mul(hn::RotateRight<32 - kHashRotation>(sum), hn::Set(kU32, kHashStateFactor));
}

void summarize(const float* values, Index count, SummaryLanes& lanes) {
  constexpr Index kVectors = kSummaryLanes / kLanes;
  // The CPU's own prefetcher stops at the end of each page.
  constexpr Index kPrefetchDistance = 1024;
  std::array<Doubles, 2 * kVectors> squares;
  std::array<Words, kVectors> hashes;
  AMP_REGRESS_UNROLL for (Index i = 0; i < 2 * kVectors; ++i) {
    squares[i] = hn::LoadU(kF64, &lanes.squares[i * kDoubleLanes]);
  }
  AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
    hashes[v] = hn::LoadU(kU32, &lanes.hashes[v * kLanes]);
  }
  // As integers, magnitudes keep their order, and NaNs come last.
  Ints largest = hn::Set(kI32, static_cast<std::int32_t>(lanes.largest_bits));
  for (Index first = 0; first < count; first += kSummaryLanes) {
    const Index ahead = std::min(first + kPrefetchDistance, count - kSummaryLanes);
    AMP_REGRESS_UNROLL for (Index i = 0; i < 2 * kVectors; ++i) {
      const Doubles wide =
          hn::PromoteTo(kF64, hn::LoadU(kHalfF32, values + first + (i * kDoubleLanes)));
      // The square is exact, so fusing changes nothing.
      squares[i] = hn::MulAdd(wide, wide, squares[i]);
    }
    AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
      __builtin_prefetch(values + ahead + (v * kLanes));
      const Floats vector = hn::LoadU(kF32, values + first + (v * kLanes));
      largest = hn::Max(largest, bits_of(hn::Abs(vector)));
      hashes[v] = add_to_hash(hashes[v], vector);
    }
  }
  AMP_REGRESS_UNROLL for (Index i = 0; i < 2 * kVectors; ++i) {
    hn::StoreU(squares[i], kF64, &lanes.squares[i * kDoubleLanes]);
  }
  AMP_REGRESS_UNROLL for (Index v = 0; v < kVectors; ++v) {
    hn::StoreU(hashes[v], kU32, &lanes.hashes[v * kLanes]);
  }
  lanes.largest_bits = static_cast<std::uint32_t>(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
