// bf16 drops 16 of a sum's bits, so an estimate with an error bound settles most results. Only
// those whose bound straddles a rounding boundary are summed again, exactly.
//
// The bound. Let [x] be the power of two at or below |x|, and h = 2^-24. Take a block of n
// products, whose factors' largest powers of two are A and B.
// - The Tensor Core takes its sum from x to x'. 2^E is at most [x] + AB, and x itself is cut only
//   where a product sets E. So it errs by at most n 2^-F [x] + (n + 1) 2^-F AB + 2h [x'].
// - The estimate sums the block from zero, rounding to nearest after each term, and adds that to y.
//   Pair j of the terms goes through at most n - 2j of the first roundings, in either order. So it
//   errs by at most h (n - 2j) |ab| for each product, and by h [y'].
// Over all blocks, Cauchy and Schwarz bound the terms in AB and in |ab| by h times the product of
// two norms, the row's and the column's, whose squares have those same weights. The travel is the
// sum of [y (1 + m)], for a margin m. If x and y are never more than e apart, then [x] is at most
// [y (1 + m)] + e (1 + 1/m), which gives e a small part in its own bound. `slack` covers the other
// terms of second order, and `least_norm` all that underflows or is taken for zero, and the higher
// E that a subnormal factor can bring.
#include "harness/arithmetic/estimated_product.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "harness/arithmetic/kernels/estimates.h"
#include "harness/arithmetic/scratch.h"

namespace amp_regress::internal {
namespace {

constexpr float slack = 1 + 0x1p-8F;
constexpr float least_norm = 0x1p-43F;
// Times this, a zero's exponent field stays below lowest_paired_product.
constexpr float greatest_norm = 0x1p40F;
constexpr float half_place = 0x1p-24F;
constexpr std::uint16_t all_zero = 0xffff;

constexpr Index least_side = 12;

constexpr Index most_bands = estimated_side / (band_vectors * 8);
static_assert(estimated_side % max_band_lines == 0 && estimated_side <= max_region_side);

using Biases = std::array<float, estimated_side>;

class EstimatedRegion {
 public:
  EstimatedRegion(const Kernels& vector, const Arithmetic& arithmetic, Index terms)
      : vector_(vector),
        kernels_(*vector.estimates),
        arithmetic_(arithmetic),
        band_lines_(band_vectors * vector.lanes),
        terms_(round_up(terms, arithmetic.block_size)),
        // The extra pair keeps the bands out of each other's cache sets.
        band_words_(((terms_ / 2) + 1) * band_lines_) {}

  bool multiply(const Operand& a, const Operand& b, const Result& result, const Region& region) {
    thread_local Scratch<std::uint32_t> word_scratch;
    thread_local Scratch<float> float_scratch;
    const Index left_count = ceil_div(region.rows, band_lines_);
    const Index right_count = ceil_div(region.columns, band_lines_);
    std::uint32_t* const left_words =
        word_scratch.reserve((left_count + right_count) * band_words_);
    std::uint32_t* const right_words = left_words + (left_count * band_words_);
    // All the left bands have floats, but only one of the right at a time.
    const Index band_floats = kernels_.needs_floats ? 2 * band_words_ : 0;
    float* const floats = float_scratch.reserve((left_count + 1) * band_floats);

    pack(transpose(a), region.first_row, region.rows, left_words);
    std::array<Band, most_bands> left;
    for (Index i = 0; i < left_count; ++i) {
      left[i] = {.words = left_words + (i * band_words_), .floats = floats + (i * band_floats)};
      if (!measure(left[i])) return false;
    }
    pack(b, region.first_column, region.columns, right_words);

    Biases row_biases{};
    Biases column_biases{};
    if (const float* const bias = result.rounded.column_bias) {
      result.transposed
          ? std::copy_n(bias + region.first_row, region.rows, row_biases.begin())
          : std::copy_n(bias + region.first_column, region.columns, column_biases.begin());
    }
    BandProduct work = bounded_product();
    for (Index column = 0; column < region.columns; column += band_lines_) {
      Band right{.words = right_words + (column / band_lines_ * band_words_),
                 .floats = floats + (left_count * band_floats)};
      if (!measure(right)) return false;
      work.right = &right;
      work.columns = std::min(band_lines_, region.columns - column);
      work.column_biases = &column_biases[column];
      for (Index row = 0; row < region.rows; row += band_lines_) {
        work.left = &left[row / band_lines_];
        work.rows = std::min(band_lines_, region.rows - row);
        work.row_biases = &row_biases[row];
        work.sums = block_.data + (row * block_.stride) + column;
        if (!kernels_.settle(arithmetic_, work)) return false;
      }
    }
    write(vector_, block_, result, region);
    return true;
  }

 private:
  static Block thread_block() {
    thread_local Scratch<float> scratch;
    return {.data = scratch.reserve(estimated_side * sum_row_stride), .stride = sum_row_stride};
  }

  /// Into bands, from some columns of `operand`, whose rows are the terms.
  void pack(const Operand& operand, Index first_line, Index lines, std::uint32_t* words) const {
    const Layout& layout = operand.layout;
    const Index term_stride = operand.transposed ? layout.sample_stride : layout.channel_stride;
    const Index line_stride = operand.transposed ? layout.channel_stride : layout.sample_stride;
    const Index padded_lines = round_up(lines, band_lines_);
    Index first = 0;
    if (operand.elements.storage == Format::bf16 && is_plain(layout) && term_stride == 1) {
      const auto* const data = static_cast<const std::uint16_t*>(operand.elements.data);
      first = operand.rows() - (operand.rows() % terms_paired_at_once);
      for (Index line = 0; line < lines; line += band_lines_) {
        kernels_.pair_lines(data + ((first_line + line) * line_stride), line_stride,
                            std::min(band_lines_, lines - line), first,
                            words + (line / band_lines_ * band_words_));
      }
    }
    for (; first < terms_; first += tile_depth) {
      const Index terms = std::min(tile_depth, operand.rows() - first);
      const Index padded_terms = std::min(tile_depth, terms_ - first);
      read(vector_, operand, {first, terms, first_line, lines}, Format::bf16, block_);
      pad(block_, terms, lines, padded_terms, padded_lines);
      for (Index line = 0; line < lines; line += band_lines_) {
        kernels_.pair_rows({block_.data + line, block_.stride}, padded_terms,
                           words + (line / band_lines_ * band_words_) + (first / 2 * band_lines_));
      }
    }
  }

  [[nodiscard]] float cut() const { return std::ldexp(1.0F, -arithmetic_.fraction_bits); }

  /// False for a value that is huge, or not finite.
  bool measure(Band& band) const {
    const auto n = static_cast<float>(arithmetic_.block_size);
    kernels_.measure(arithmetic_.block_size, (n + 1) * cut() / half_place, terms_, band);
    for (Index i = 0; i < band_lines_; ++i) {
      band.norms[i] = band.smallest[i] == all_zero ? 0 : std::sqrt(band.norms[i]) + least_norm;
      if (!(band.norms[i] <= greatest_norm)) return false;
    }
    return true;
  }

  [[nodiscard]] BandProduct bounded_product() const {
    const auto n = static_cast<float>(arithmetic_.block_size);
    const float per_power = (n * cut()) + (2 * half_place);
    const float blocks = static_cast<float>(terms_) / n;
    const float growth = slack / (1 - (per_power * blocks * (1 + (1 << travel_margin_bits))));
    return {.terms = terms_,
            .error_per_travel = growth * (per_power + half_place),
            .error_per_norms = growth * half_place};
  }

  const Kernels& vector_;
  const EstimateKernels& kernels_;
  const Arithmetic& arithmetic_;
  Index band_lines_;
  Index terms_;  ///< Padded to whole blocks.
  Index band_words_;
  Block block_ = thread_block();  ///< First the terms on their way into bands, and then the sums.
};

}  // namespace

bool suits_estimates(const Kernels& vector, const Arithmetic& arithmetic, Index rows, Index columns,
                     Index terms) {
  return vector.estimates != nullptr && arithmetic.input == Format::bf16 &&
         arithmetic.accumulator == Format::fp32 &&
         (arithmetic.block_size == 8 || arithmetic.block_size == 16) &&
         (arithmetic.fraction_bits == 24 || arithmetic.fraction_bits == 25) &&
         arithmetic.lowest_exponent <= -126 && terms <= vector.estimates->most_terms &&
         std::min(rows, columns) >= least_side;
}

bool try_estimates(const Kernels& vector, const Arithmetic& arithmetic, const Operand& a,
                   const Operand& b, const Result& result, const Region& region) {
  return suits_estimates(vector, arithmetic, region.rows, region.columns, a.columns()) &&
         EstimatedRegion(vector, arithmetic, a.columns()).multiply(a, b, result, region);
}

}  // namespace amp_regress::internal
