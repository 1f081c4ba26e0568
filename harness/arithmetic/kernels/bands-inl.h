// Packing and measuring the bands that estimates-inl.h multiplies.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

using Words = hn::Vec<hn::ScalableTag<std::uint32_t>>;
using Halves = hn::Vec<hn::ScalableTag<std::uint16_t>>;
constexpr hn::ScalableTag<std::uint16_t> u16_tag;

constexpr Index band_lines = band_vectors * lane_count;

HWY_INLINE Floats even_terms(Words pairs) { return hn::BitCast(f32_tag, hn::ShiftLeft<16>(pairs)); }
HWY_INLINE Floats odd_terms(Words pairs) {
  return hn::BitCast(f32_tag, hn::And(pairs, hn::Set(u32_tag, 0xffff0000)));
}

/// The larger of each word's halves, in its high half.
HWY_INLINE Floats larger_half(Halves halves) {
  const Words words = hn::BitCast(u32_tag, halves);
  return odd_terms(hn::Max(words, hn::ShiftLeft<16>(words)));
}

using LineStarts = std::array<const std::uint16_t*, lane_count>;
constexpr Index pairs_at_once = terms_paired_at_once / 2;

#if HWY_TARGET <= HWY_AVX3

/// Lane `i` of each stored vector comes from line `i`.
HWY_INLINE void store_across(const LineStarts& lines, Index term, std::uint32_t* words) {
  static_assert(pairs_at_once == lane_count);
  std::array<Words, lane_count> rows;
  AMP_REGRESS_UNROLL for (Index i = 0; i < lane_count; ++i) {
    rows[i] = hn::BitCast(u32_tag, hn::LoadU(u16_tag, lines[i] + term));
  }
  // Each round of separating the even lanes from the odd ones rotates the index by one bit.
  AMP_REGRESS_UNROLL for (Index width = lane_count; width > 1; width /= 2) {
    const std::array<Words, lane_count> before = rows;
    AMP_REGRESS_UNROLL for (Index i = 0; i < lane_count / 2; ++i) {
      rows[i] = hn::ConcatEven(u32_tag, before[(2 * i) + 1], before[2 * i]);
      rows[i + (lane_count / 2)] = hn::ConcatOdd(u32_tag, before[(2 * i) + 1], before[2 * i]);
    }
  }
  AMP_REGRESS_UNROLL for (Index i = 0; i < lane_count; ++i) {
    hn::Store(rows[i], u32_tag, words + (i * band_lines));
  }
}

#else

/// The same. AVX2 is slow to move words between the halves of a vector, so the loads do that.
HWY_INLINE void store_across(const LineStarts& lines, Index term, std::uint32_t* words) {
  const hn::Full128<std::uint16_t> four_pairs;
  AMP_REGRESS_UNROLL for (Index pair = 0; pair < pairs_at_once; pair += 4) {
    const Index at = term + (2 * pair);
    std::array<Words, 4> rows;
    AMP_REGRESS_UNROLL for (Index i = 0; i < 4; ++i) {
      rows[i] = hn::BitCast(u32_tag, hn::Combine(u16_tag, hn::LoadU(four_pairs, lines[i + 4] + at),
                                                 hn::LoadU(four_pairs, lines[i] + at)));
    }
    const std::array<Words, 4> columns = transposed_squares(u32_tag, rows);
    AMP_REGRESS_UNROLL for (Index i = 0; i < 4; ++i) {
      hn::Store(columns[i], u32_tag, words + ((pair + i) * band_lines));
    }
  }
}

#endif

void pair_lines(const std::uint16_t* from, Index stride, Index lines, Index terms,
                std::uint32_t* words) {
  constexpr Index terms_ahead = 4 * terms_paired_at_once;
  for (Index first = 0; first < band_lines; first += lane_count) {
    LineStarts starts;  // The last line is repeated to fill the band.
    for (Index i = 0; i < lane_count; ++i) {
      starts[i] = from + (std::min(first + i, lines - 1) * stride);
    }
    for (Index term = 0; term < terms; term += terms_paired_at_once) {
      const Index ahead = std::min(term + terms_ahead, terms - 1);
      AMP_REGRESS_UNROLL for (const std::uint16_t* const line : starts) {
        __builtin_prefetch(line + ahead);
      }
      store_across(starts, term, words + (term / 2 * band_lines) + first);
    }
  }
}

void pair_rows(Block from, Index terms, std::uint32_t* words) {
  for (Index term = 0; term < terms; term += 2, words += band_lines) {
    AMP_REGRESS_UNROLL for (Index at = 0; at < band_lines; at += lane_count) {
      const float* const source = from.data + (term * from.stride) + at;
      const Words even = hn::BitCast(u32_tag, hn::Load(f32_tag, source));
      const Floats odd = odd_terms(hn::BitCast(u32_tag, hn::Load(f32_tag, source + from.stride)));
      hn::Store(hn::Or(hn::BitCast(u32_tag, odd), hn::ShiftRight<16>(even)), u32_tag, words + at);
    }
  }
}

/// What `measure` has gathered about one vector of lines.
struct LineSizes {
  Floats weighted;  ///< A pair's squares count once for each pair from it on.
  Floats largest;
  Halves smallest;
};

template <Index block_terms, bool widens>
HWY_INLINE void measure_block(const std::uint32_t* words, float* floats, LineSizes& sizes) {
  Floats squares = hn::Zero(f32_tag);
  Floats weighted = hn::Zero(f32_tag);
  Halves largest = hn::Zero(u16_tag);
  AMP_REGRESS_UNROLL for (Index pair = 0; pair < block_terms / 2; ++pair) {
    const Words pairs = hn::Load(u32_tag, words + (pair * band_lines));
    const Floats even = even_terms(pairs);
    const Floats odd = odd_terms(pairs);
    if constexpr (widens) {
      hn::Store(even, f32_tag, floats + (2 * pair * band_lines));
      hn::Store(odd, f32_tag, floats + (((2 * pair) + 1) * band_lines));
    }
    squares = hn::MulAdd(even, even, hn::MulAdd(odd, odd, squares));
    weighted = hn::Add(weighted, squares);
    const Halves magnitudes = hn::And(hn::BitCast(u16_tag, pairs), hn::Set(u16_tag, 0x7fff));
    largest = hn::Max(largest, magnitudes);
    sizes.smallest = hn::Min(sizes.smallest, hn::Sub(magnitudes, hn::Set(u16_tag, 1)));
  }
  const Floats power = hn::And(larger_half(largest), from_bits(hn::Set(i32_tag, exponent_mask)));
  sizes.largest = hn::MulAdd(power, power, sizes.largest);
  sizes.weighted = hn::Add(sizes.weighted, weighted);
}

template <Index block_terms, bool widens>
void measure_blocks(float largest_weight, Index terms, Band& band) {
  std::array<LineSizes, band_vectors> sizes;
  sizes.fill({hn::Zero(f32_tag), hn::Zero(f32_tag), hn::Set(u16_tag, 0xffff)});
  const std::uint32_t* const words = band.words;
  float* const floats = band.floats;
  for (Index term = 0; term < terms; term += block_terms) {
    AMP_REGRESS_UNROLL for (Index v = 0; v < band_vectors; ++v) {
      measure_block<block_terms, widens>(
          words + (term / 2 * band_lines) + (v * lane_count),
          widens ? floats + (term * band_lines) + (v * lane_count) : nullptr, sizes[v]);
    }
  }
  for (Index v = 0; v < band_vectors; ++v) {
    hn::StoreU(hn::MulAdd(sizes[v].largest, hn::Set(f32_tag, largest_weight),
                          hn::Add(sizes[v].weighted, sizes[v].weighted)),
               f32_tag, &band.norms[v * lane_count]);
    std::array<std::uint16_t, 2 * lane_count> halves{};
    hn::StoreU(sizes[v].smallest, u16_tag, halves.data());
    for (Index i = 0; i < lane_count; ++i) {
      band.smallest[(v * lane_count) + i] = std::min(halves[2 * i], halves[(2 * i) + 1]);
    }
  }
}

template <bool widens>
void measure(int block_size, float largest_weight, Index terms, Band& band) {
  block_size == 8 ? measure_blocks<8, widens>(largest_weight, terms, band)
                  : measure_blocks<16, widens>(largest_weight, terms, band);
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
