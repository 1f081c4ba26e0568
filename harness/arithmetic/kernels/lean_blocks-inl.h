// Tensor Core blocks with fp32 sums, in 32-bit lanes. A product of 11-bit significands is exact in
// a float, so a term costs four operations: multiply, scale by 2^(F-E), truncate to an integer,
// add. That is exact while E stays in the lean range; tensor_core-inl.h sees to it.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

// With F at most 25, 2^(E-F) is normal down to here.
constexpr int lowest_lean = -101;
constexpr int max_lean_fraction_bits = 25;
// From here, tile_depth products and a running sum cannot add up to 2^128.
constexpr int highest_lean = 116;

// Only a block of sixteen can overflow 32 bits, and by less than its running sum's 2^26. So a
// total that wrapped around has at least this magnitude.
constexpr float may_have_wrapped = 0x1p31F - 0x1p27F;

/// How a block's total becomes the new sum.
enum class Total : std::uint8_t {
  whole,
  short_sum,  ///< Cut to F fraction bits. With so few, no total comes near 32 bits.
  in_halves,  ///< For 32 fp8 products: each is below 3.52, so sixteen and a sum cannot wrap around.
};

constexpr int max_short_sum_bits = 16;

constexpr Index rows_per_lean_pass = has_32_registers ? 2 : 1;

/// The largest product's exponent in one block, for four vectors of sums. It is at least
/// `lowest_lean`. With `watchful`, it is one more than that wherever some product is not zero.
template <bool watchful>
struct LargestProduct {
  static constexpr std::uint8_t farthest = (2 * highest_factor) - lowest_lean;

  HWY_INLINE void reset() { nearest = hn::Set(u8_tag, farthest); }

  HWY_INLINE void add(std::uint32_t left_word, const std::uint32_t* right_words) {
    const Bytes left = hn::BitCast(u8_tag, hn::Set(u32_tag, left_word));
    const Bytes right = hn::BitCast(u8_tag, hn::Load(u32_tag, right_words));
    nearest = pinned(hn::Min(nearest, hn::SaturatedAdd(left, right)));
    if constexpr (watchful) {
      // Below farthest unless a factor is zero, and never below the true distance.
      const Bytes floor = hn::Max(hn::Max(left, hn::Set(u8_tag, farthest - 1)), right);
      nearest = pinned(hn::Min(nearest, floor));
    }
  }

  [[nodiscard]] HWY_INLINE Ints biased() const {
    static_assert((2 * highest_factor) + fp32_bias == 255, "so inverting a distance biases it");
    return hn::Not(hn::BitCast(i32_tag, nearest));
  }

  Bytes nearest;
};

/// Starts a block of one sum: returns 2^(F-E). `scaling` less the bits of 2^E gives its bits.
template <bool watchful>
HWY_INLINE Floats scale_for(Floats sum, Floats largest_product, Ints scaling, Floats& peak) {
  const Ints power =
      hn::And(bits_of(larger_magnitude(sum, largest_product)), hn::Set(i32_tag, exponent_mask));
  if constexpr (watchful) {
    const auto too_low =
        hn::Eq(power, hn::Set(i32_tag, (lowest_lean + 1 + fp32_bias) << fp32_fraction_bits));
    peak =
        hn::IfThenElse(hn::RebindMask(f32_tag, too_low), hn::Set(f32_tag, may_have_wrapped), peak);
  }
  return pinned(from_bits(hn::Sub(scaling, power)));  // Or `power` stays in a register too.
}

/// Needs the truncating mode. Both parts convert exactly, so the result is rounded once.
HWY_INLINE Floats sum_of_halves(Ints first, Ints second) {
  const Ints low_byte = hn::Set(i32_tag, 0xff);
  const Ints high = hn::Add(hn::ShiftRight<8>(first), hn::ShiftRight<8>(second));
  const Ints low = hn::Add(hn::And(first, low_byte), hn::And(second, low_byte));
  return hn::MulAdd(hn::ConvertTo(f32_tag, high), hn::Set(f32_tag, 0x1p8F),
                    hn::ConvertTo(f32_tag, low));
}

/// Calls `body(row, vector)` for each register.
template <Index vector_count, typename Body>
HWY_INLINE void for_each_lean_sum(const Body& body) {
  AMP_REGRESS_UNROLL for (Index r = 0; r < rows_per_lean_pass; ++r) {
    AMP_REGRESS_UNROLL for (Index v = 0; v < vector_count; ++v) body(r, v);
  }
}

/// Needs the truncating mode. Writes the new sums of `rows_per_lean_pass` rows to `results`, with a
/// NaN for each that it cannot vouch for: a total may have wrapped around, or, with `watchful`, E
/// may have been below the lean range. While E is in it, a product that underflows would be
/// truncated to zero anyway.
template <Index block_terms, Index vector_count, bool watchful, Total kind>
HWY_NOINLINE HWY_FLATTEN void lean_rows(const Tile& tile, Index row, int fraction_bits,
                                        float* results) {
  constexpr bool may_wrap = block_terms == 16 && kind == Total::whole;
  const Ints kept_bits = hn::Set(i32_tag, -(1 << std::max(0, fp32_fraction_bits - fraction_bits)));
  const Ints scaling =
      hn::ShiftLeft<fp32_fraction_bits>(hn::Set(i32_tag, (2 * fp32_bias) + fraction_bits));
  const float* a = tile.strip.values + (row * tile_depth);
  const float* b = tile.panel.values;
  const std::uint32_t* a_exponents = tile.strip.exponents + (row * tile_depth);
  const std::uint32_t* b_exponents = tile.panel.exponents;
  std::array<LargestProduct<watchful>, rows_per_lean_pass> largest;
  const auto add_exponents = [&](Index k) HWY_ATTR {
    AMP_REGRESS_UNROLL for (Index r = 0; r < rows_per_lean_pass; ++r) {
      if (k == 0) largest[r].reset();
      largest[r].add(a_exponents[(r * tile_depth) + k], b_exponents + (k * lane_count));
    }
  };
  AMP_REGRESS_UNROLL for (Index k = 0; k < block_terms; ++k) add_exponents(k);

  auto sums = load_sums<rows_per_lean_pass, vector_count>(tile.sums + (row * sum_row_stride));
  Registers<Floats, rows_per_lean_pass, vector_count> peaks{};
  for (const float* const end = a + tile.depth; a != end;) {
    Registers<Floats, rows_per_lean_pass, vector_count> scales;
    Registers<Ints, rows_per_lean_pass, vector_count> totals;
    [[maybe_unused]] Registers<Ints, rows_per_lean_pass, vector_count> first_halves;
    for_each_lean_sum<vector_count>([&](Index r, Index v) HWY_ATTR {
      scales[r][v] = scale_for<watchful>(sums[r][v], to_exponent_field(largest[r].biased(), v),
                                         scaling, peaks[r][v]);
      totals[r][v] = truncate(hn::Mul(sums[r][v], scales[r][v]));
    });

    // The next block's exponents ride along, because only one port takes these byte operations.
    // After the last block they come from the slack behind the buffers, and go unused.
    a_exponents += block_terms;
    b_exponents += block_terms * lane_count;
    AMP_REGRESS_UNROLL for (Index k = 0; k < block_terms; ++k) {
      add_exponents(k);
      for_each_lean_sum<vector_count>([&](Index r, Index v) HWY_ATTR {
        const Floats product = hn::Mul(hn::Set(f32_tag, a[(r * tile_depth) + k]),
                                       hn::Load(f32_tag, b + (k * panel_width) + (v * lane_count)));
        const Ints term = truncate(hn::Mul(product, scales[r][v]));
        const bool starts_half = kind == Total::in_halves && k == block_terms / 2;
        if (starts_half) first_halves[r][v] = totals[r][v];
        totals[r][v] = pinned(starts_half ? term : hn::Add(totals[r][v], term));
      });
    }
    a += block_terms;
    b += block_terms * panel_width;

    for_each_lean_sum<vector_count>([&](Index r, Index v) HWY_ATTR {
      Floats total = kind == Total::in_halves ? sum_of_halves(first_halves[r][v], totals[r][v])
                                              : hn::ConvertTo(f32_tag, totals[r][v]);
      if constexpr (kind == Total::short_sum) total = from_bits(hn::And(bits_of(total), kept_bits));
      if constexpr (may_wrap) peaks[r][v] = larger_magnitude(peaks[r][v], total);
      const Ints unit =
          hn::Sub(hn::Set(i32_tag, (2 * fp32_bias) << fp32_fraction_bits), bits_of(scales[r][v]));
      sums[r][v] = hn::Mul(total, from_bits(unit));
    });
  }
  if constexpr (may_wrap || watchful) {
    for_each_lean_sum<vector_count>([&](Index r, Index v) HWY_ATTR {
      const auto doubtful = hn::Ge(peaks[r][v], hn::Set(f32_tag, may_have_wrapped));
      sums[r][v] = hn::Or(sums[r][v], hn::VecFromMask(f32_tag, doubtful));
    });
  }
  store_sums<rows_per_lean_pass, vector_count>(sums, results + (row * sum_row_stride));
}

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
