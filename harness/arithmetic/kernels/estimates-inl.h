// The vector loops of estimated_product.cpp, which has the method and its proof.

HWY_BEFORE_NAMESPACE();
namespace amp_regress::internal::HWY_NAMESPACE {
namespace {

/// How the terms are multiplied.
enum class Terms : std::uint8_t { as_floats, as_pairs };

constexpr Index band_area = band_lines * band_lines;
constexpr Index estimated_rows = 4;
/// This many terms of two bands stay in the first-level cache, beside the sums.
constexpr Index band_depth = 128;

/// `sums` plus the products of each word's two bf16s, rounded to nearest after each. This is
/// AVX512-BF16's instruction, for which Highway 1.0 has no target.
template <typename Vector>
HWY_INLINE Vector add_pairs(Vector sums, Words a, Words b) {
  auto raw = sums.raw;
  asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
  return Vector{raw};
}

/// Adds step `k` of a block, which is one term of floats or a pair of bf16s, to one of its totals.
HWY_INLINE Floats add_step(Floats total, Index k, const float* a, const float* b) {
  const Floats left = hn::Set(f32_tag, a[k * band_lines]);
  const Floats right = hn::Load(f32_tag, b + (k * band_lines));
  return k == 0 ? hn::Mul(left, right) : hn::MulAdd(left, right, total);
}

HWY_INLINE Floats add_step(Floats total, Index k, const std::uint32_t* a, const std::uint32_t* b) {
  return add_pairs(k == 0 ? hn::Zero(f32_tag) : total, hn::Set(u32_tag, a[k * band_lines]),
                   hn::Load(u32_tag, b + (k * band_lines)));
}

HWY_INLINE Floats travelled(Floats travel, Floats sum) {
  const Ints margin = hn::Set(i32_tag, 2 << (fp32_fraction_bits - travel_margin_bits));
  return hn::Add(
      travel, from_bits(hn::And(hn::Add(bits_of(sum), margin), hn::Set(i32_tag, exponent_mask))));
}

constexpr Index estimated_vectors = estimated_rows * band_vectors;

/// Adjacent vectors that a loop changes. They stay in registers if there are enough.
class HeldVectors {
 public:
  HWY_INLINE explicit HeldVectors(float* memory) : memory_(memory) {
    AMP_REGRESS_UNROLL for (Index i = 0; i < held_count; ++i) held_[i] = load(i);
  }
  HWY_INLINE void write_back() {
    AMP_REGRESS_UNROLL for (Index i = 0; i < held_count; ++i) store(i, held_[i]);
  }

  /// Left alone, GCC keeps a second copy on the stack, and stores both in every round.
  HWY_INLINE void start_round() {
    if constexpr (!has_32_registers) asm volatile("" : "+r"(memory_));
  }

  HWY_INLINE Floats operator[](Index i) const { return has_32_registers ? held_[i] : load(i); }
  HWY_INLINE void set(Index i, Floats values) {
    if constexpr (has_32_registers) {
      held_[i] = values;
    } else {
      store(i, values);
    }
  }

 private:
  [[nodiscard]] HWY_INLINE Floats load(Index i) const {
    return hn::Load(f32_tag, memory_ + (i * lane_count));
  }
  HWY_INLINE void store(Index i, Floats values) {
    hn::Store(values, f32_tag, memory_ + (i * lane_count));
  }

  static constexpr Index held_count = has_32_registers ? estimated_vectors : 0;
  float* memory_;
  std::array<Floats, held_count> held_;
};

/// Adds `terms` terms to some rows of estimates. Their travels lie `band_area` behind them, and
/// lack the latest estimate: that is counted during the next block, on units that do not multiply.
template <Index block_terms, typename Element>
HWY_NOINLINE HWY_FLATTEN void estimate_rows(const Element* a, const Element* b, Index terms,
                                            float* estimates) {
  constexpr Index steps = block_terms / (std::is_same_v<Element, float> ? 1 : 2);
  HeldVectors sums(estimates);
  HeldVectors travels(estimates + band_area);
  for (Index term = 0; term < terms; term += block_terms) {
    sums.start_round();
    travels.start_round();
    std::array<Floats, estimated_vectors> totals{};
    AMP_REGRESS_UNROLL for (Index k = 0; k < steps; ++k) {
      AMP_REGRESS_UNROLL for (Index i = 0; i < estimated_vectors; ++i) {
        totals[i] = pinned(
            add_step(totals[i], k, a + (i / band_vectors), b + (i % band_vectors * lane_count)));
      }
      const Index end = (k + 1) * estimated_vectors / steps;
      AMP_REGRESS_UNROLL for (Index i = k * estimated_vectors / steps; i < end; ++i) {
        travels.set(i, pinned(travelled(travels[i], sums[i])));
      }
    }
    AMP_REGRESS_UNROLL for (Index i = 0; i < estimated_vectors; ++i) {
      sums.set(i, hn::Add(sums[i], totals[i]));
    }
    a += steps * band_lines;
    b += steps * band_lines;
  }
  sums.write_back();
  travels.write_back();
}

template <Index block_terms, Terms kind>
void estimate(const BandProduct& work, float* estimates) {
  for (Index first = 0; first < work.terms; first += band_depth) {
    const Index terms = std::min(band_depth, work.terms - first);
    const auto from = [&](const Band* band) {
      if constexpr (kind == Terms::as_floats) {
        return band->floats + (first * band_lines);
      } else {
        return band->words + (first / 2 * band_lines);
      }
    };
    for (Index row = 0; row < work.rows; row += estimated_rows) {
      estimate_rows<block_terms>(from(work.left) + row, from(work.right), terms,
                                 estimates + (row * band_lines));
    }
  }
}

/// Whether a rounding boundary of bf16 lies between the two, or on either.
HWY_INLINE auto may_round_apart(Floats low, Floats high) {
  const Words first = hn::BitCast(u32_tag, low);
  const Words second = hn::BitCast(u32_tag, high);
  const Words inner = hn::Add(hn::Min(first, second), hn::Set(u32_tag, 0x7fff));
  const Words outer = hn::Add(hn::Max(first, second), hn::Set(u32_tag, 0x8000));
  return hn::Gt(hn::BitCast(i32_tag, hn::ShiftRight<16>(hn::Xor(inner, outer))), hn::Zero(i32_tag));
}

/// Sums that each have a row and a column of their own. The last is repeated to fill a vector.
struct DoubtfulSums {
  HWY_ALIGN std::array<std::int32_t, band_area> rows;
  HWY_ALIGN std::array<std::int32_t, band_area> columns;
  HWY_ALIGN std::array<float, band_area> sums;
  Index count = 0;
};

/// Writes the estimates as the sums, and lists those whose rounding to bf16 is open.
void find_doubtful(const BandProduct& given, const float* estimates, DoubtfulSums& doubtful) {
  constexpr Index word_bits = 64;
  const BandProduct work = given;  // No store can change a copy, so it stays in registers.
  const Floats per_travel = hn::Set(f32_tag, work.error_per_travel);
  // StoreMaskBits may write eight bytes.
  std::array<std::uint8_t, (band_area + word_bits) / 8> bits{};
  for (Index row = 0; row < work.rows; ++row) {
    const Floats per_norm = hn::Set(f32_tag, work.error_per_norms * work.left->norms[row]);
    AMP_REGRESS_UNROLL for (Index column = 0; column < band_lines; column += lane_count) {
      const Index at = (row * band_lines) + column;
      const Floats sum = hn::Load(f32_tag, estimates + at);
      const Floats travel = travelled(hn::Load(f32_tag, estimates + band_area + at), sum);
      const Floats error = hn::MulAdd(
          travel, per_travel, hn::Mul(hn::LoadU(f32_tag, &work.right->norms[column]), per_norm));
      const Floats bias = hn::Add(hn::LoadU(f32_tag, work.column_biases + column),
                                  hn::Set(f32_tag, work.row_biases[row]));
      hn::Store(sum, f32_tag, work.sums + (row * sum_row_stride) + column);
      hn::StoreMaskBits(
          i32_tag,
          may_round_apart(hn::Add(hn::Sub(sum, error), bias), hn::Add(hn::Add(sum, error), bias)),
          &bits[at / 8]);
    }
  }
  Index count = 0;
  for (Index first = 0; first < work.rows * band_lines; first += word_bits) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bits[first / 8], sizeof word);
    for (; word != 0; word &= word - 1) {
      const auto at = static_cast<std::uint32_t>(first + std::countr_zero(word));
      doubtful.rows[count] = static_cast<std::int32_t>(at / band_lines);
      doubtful.columns[count] = static_cast<std::int32_t>(at % band_lines);
      count += doubtful.columns[count] < work.columns ? 1 : 0;
    }
  }
  doubtful.count = count;
  for (Index i = count; i < round_up(count, lane_count); ++i) {
    doubtful.rows[i] = doubtful.rows[count - 1];
    doubtful.columns[i] = doubtful.columns[count - 1];
  }
}

/// Of one pair of a band, the word of line `lines[i]` in lane `i`.
HWY_INLINE Words pick(const std::uint32_t* words, Ints lines) {
  const Words low = hn::Load(u32_tag, words);
  const Words high = hn::Load(u32_tag, words + lane_count);
#if HWY_TARGET <= HWY_AVX3
  return Words{_mm512_permutex2var_epi32(low.raw, lines.raw, high.raw)};
#else
  const auto from = [&](Words half) HWY_ATTR {
    return _mm256_castsi256_ps(_mm256_permutevar8x32_epi32(half.raw, lines.raw));
  };
  const Floats is_high = from_bits(hn::ShiftLeft<28>(lines));
  return Words{_mm256_castps_si256(_mm256_blendv_ps(from(low), from(high), is_high.raw))};
#endif
}

/// The products of one block of some doubtful sums, and the largest of their exponents.
template <Index block_terms, Terms kind>
struct BlockProducts {
  /// Replaces one pair of products. `left` and `right` are the starts of the block.
  HWY_INLINE void take(Index pair, const std::uint32_t* left, const std::uint32_t* right) {
    const auto field = [&](Words words) HWY_ATTR {
      return hn::And(hn::BitCast(u16_tag, words), hn::Set(u16_tag, exponent_mask >> 16));
    };
    const Words a = pick(left + (pair * band_lines), rows);
    const Words b = pick(right + (pair * band_lines), columns);
    if (pair == 0) fields = hn::Set(u16_tag, (lowest_paired_product + (2 * fp32_bias)) << 7);
    fields = pinned(hn::Max(fields, hn::Add(field(a), field(b))));
    if constexpr (kind == Terms::as_pairs) {
      const Words even = hn::Set(u32_tag, 0xffff);
      products[2 * pair] = add_pairs(hn::Zero(f32_tag), hn::And(even, a), b);
      products[(2 * pair) + 1] = add_pairs(hn::Zero(f32_tag), hn::AndNot(even, a), b);
    } else {
      products[2 * pair] = hn::Mul(even_terms(a), even_terms(b));
      products[(2 * pair) + 1] = hn::Mul(odd_terms(a), odd_terms(b));
    }
  }

  /// 2^E for the largest product, but with a fraction that means nothing.
  [[nodiscard]] HWY_INLINE Floats largest() const {
    const Words words = hn::BitCast(u32_tag, hn::Sub(fields, hn::Set(u16_tag, fp32_bias << 7)));
    return hn::BitCast(f32_tag, hn::Max(words, hn::ShiftLeft<16>(words)));
  }

  Ints rows;
  Ints columns;
  std::array<Floats, block_terms> products{};
  Halves fields{};
};

/// The lean kernel's steps, with another row and column in each lane. Needs the truncating mode.
/// False if a total may have wrapped around.
template <Index block_terms, Terms kind>
HWY_NOINLINE HWY_FLATTEN bool sum_exactly(const BandProduct& work, int fraction_bits,
                                          DoubtfulSums& doubtful) {
  constexpr Index pairs = block_terms / 2;
  constexpr Index step = pairs * band_lines;
  const Ints scaling =
      hn::ShiftLeft<fp32_fraction_bits>(hn::Set(i32_tag, (2 * fp32_bias) + fraction_bits));
  const Ints one = hn::Set(i32_tag, (2 * fp32_bias) << fp32_fraction_bits);
  const std::uint32_t* const left = work.left->words;
  const std::uint32_t* const right = work.right->words;
  Floats peak = hn::Zero(f32_tag);
  for (Index first = 0; first < work.terms; first += band_depth) {
    const Index start = first / 2 * band_lines;
    const Index end = std::min(first + band_depth, work.terms) / 2 * band_lines;
    for (Index i = 0; i < doubtful.count; i += lane_count) {
      BlockProducts<block_terms, kind> block{.rows = hn::Load(i32_tag, &doubtful.rows[i]),
                                             .columns = hn::Load(i32_tag, &doubtful.columns[i])};
      Floats sum = first == 0 ? hn::Zero(f32_tag) : hn::Load(f32_tag, &doubtful.sums[i]);
      // Each block waits for the last one's sum, so the next one's products are made meanwhile.
      const auto add_block = [&](const auto& meanwhile) HWY_ATTR {
        const Floats scale = scale_for<false>(sum, block.largest(), scaling, peak);
        Ints total = truncate(hn::Mul(sum, scale));
        AMP_REGRESS_UNROLL for (Index pair = 0; pair < pairs; ++pair) {
          const Floats even = block.products[2 * pair];
          const Floats odd = block.products[(2 * pair) + 1];
          meanwhile(pair);
          total = pinned(hn::Add(total, pinned(hn::Add(truncate(hn::Mul(even, scale)),
                                                       truncate(hn::Mul(odd, scale))))));
        }
        const Floats units = hn::ConvertTo(f32_tag, total);
        if constexpr (block_terms == 16) peak = larger_magnitude(peak, units);
        sum = hn::Mul(units, from_bits(hn::Sub(one, bits_of(scale))));
      };
      AMP_REGRESS_UNROLL for (Index pair = 0; pair < pairs; ++pair) {
        block.take(pair, left + start, right + start);
      }
      for (Index next = start + step; next < end; next += step) {
        add_block([&](Index pair) HWY_ATTR { block.take(pair, left + next, right + next); });
      }
      add_block([](Index /*pair*/) {});
      hn::Store(sum, f32_tag, &doubtful.sums[i]);
    }
  }
  return hn::AllTrue(f32_tag, hn::Lt(peak, hn::Set(f32_tag, may_have_wrapped)));
}

/// Whether every product of the doubtful sums is zero, or within the range of `sum_exactly`.
bool products_are_in_range(const BandProduct& work, const DoubtfulSums& doubtful) {
  const auto in_range = [](std::uint32_t a, std::uint32_t b) {
    const auto exponent = [](std::uint32_t less_one) {
      return static_cast<int>((less_one + 1) >> 7) - fp32_bias;
    };
    return exponent(a) + exponent(b) > lowest_paired_product;
  };
  const auto& rows = work.left->smallest;
  const auto& columns = work.right->smallest;
  if (in_range(*std::min_element(rows.begin(), rows.begin() + band_lines),
               *std::min_element(columns.begin(), columns.begin() + band_lines))) {
    return true;
  }
  for (Index i = 0; i < doubtful.count; ++i) {
    if (!in_range(rows[doubtful.rows[i]], columns[doubtful.columns[i]])) return false;
  }
  return true;
}

template <Index block_terms, Terms kind>
bool settle_blocks(int fraction_bits, const BandProduct& work) {
  HWY_ALIGN std::array<float, 2 * band_area> estimates{};
  estimate<block_terms, kind>(work, estimates.data());
  DoubtfulSums doubtful;
  find_doubtful(work, estimates.data(), doubtful);
  if (doubtful.count == 0) return true;
  if (!products_are_in_range(work, doubtful)) return false;
  const FloatMode mode(FloatMode::Kind::truncating);
  if (!sum_exactly<block_terms, kind>(work, fraction_bits, doubtful)) return false;
  for (Index i = 0; i < doubtful.count; ++i) {
    work.sums[(doubtful.rows[i] * sum_row_stride) + doubtful.columns[i]] = doubtful.sums[i];
  }
  return true;
}

template <Terms kind>
bool settle(const Arithmetic& arithmetic, const BandProduct& work) {
  return arithmetic.block_size == 8 ? settle_blocks<8, kind>(arithmetic.fraction_bits, work)
                                    : settle_blocks<16, kind>(arithmetic.fraction_bits, work);
}

template <Terms kind>
constexpr EstimateKernels estimate_kernels{
    .needs_floats = kind == Terms::as_floats,
    .most_terms = kind == Terms::as_pairs ? 16384 : 512 * lane_count,
    .pair_lines = pair_lines,
    .pair_rows = pair_rows,
    .measure = measure<kind == Terms::as_floats>,
    .settle = settle<kind>};

}  // namespace
}  // namespace amp_regress::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
