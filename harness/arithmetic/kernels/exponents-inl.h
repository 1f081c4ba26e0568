// The exponents of a strip or a panel as bytes, so that one operation serves four vectors of sums.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

// An exponent is packed as its distance below kHighestFactor, and a zero as kNoExponent. The
// saturating sum of two such bytes is then the distance for their product, or again kNoExponent.
constexpr int kHighestFactor = 64;
constexpr int kNoExponent = 255;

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

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
