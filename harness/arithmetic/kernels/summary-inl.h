// The vector part of `summarize`.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::HWY_NAMESPACE {
namespace {

void summarize(const float* values, Index count, SummaryLanes& lanes, std::uint32_t* bits) {
  constexpr Index kAccumulators = kSummaryLanes / kDoubleLanes;
  std::array<Doubles, kAccumulators> squares;
  AMP_REGRESS_UNROLL for (Index i = 0; i < kAccumulators; ++i) {
    squares[i] = hn::LoadU(kF64, &lanes.squares[i * kDoubleLanes]);
  }
  // As integers, magnitudes keep their order, and NaNs come last.
  Ints largest = hn::Set(kI32, static_cast<std::int32_t>(lanes.largest_bits));
  for (Index first = 0; first < count; first += kSummaryLanes) {
    AMP_REGRESS_UNROLL for (Index i = 0; i < kAccumulators; ++i) {
      const Doubles wide =
          hn::PromoteTo(kF64, hn::LoadU(kHalfF32, values + first + (i * kDoubleLanes)));
      // The square is exact, so fusing changes nothing.
      squares[i] = hn::MulAdd(wide, wide, squares[i]);
    }
    AMP_REGRESS_UNROLL for (Index i = 0; i < kSummaryLanes; i += kLanes) {
      const Floats vector = hn::LoadU(kF32, values + first + i);
      largest = hn::Max(largest, bits_of(hn::Abs(vector)));
      // Adding zero turns -0 into +0.
      const Floats canonical = hn::IfThenElse(hn::IsNaN(vector), from_bits(hn::Set(kI32, -1)),
                                              hn::Add(vector, hn::Zero(kF32)));
      hn::StoreU(hn::BitCast(kU32, canonical), kU32, bits + first + i);
    }
  }
  AMP_REGRESS_UNROLL for (Index i = 0; i < kAccumulators; ++i) {
    hn::StoreU(squares[i], kF64, &lanes.squares[i * kDoubleLanes]);
  }
  lanes.largest_bits = static_cast<std::uint32_t>(hn::GetLane(hn::MaxOfLanes(kI32, largest)));
}

}  // namespace
}  // namespace amp_regress::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
