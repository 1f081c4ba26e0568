#pragma once

// What estimated_product.cpp asks of each vector target.

#include "harness/arithmetic/kernels/kernels.h"

namespace amp_regress::internal {

/// A line is a row of the left operand, or a column of the right one. A band is two vectors of
/// lines, stored pair by pair: each word has an even term as a bf16 in its low half, and the next
/// term in its high half.
inline constexpr Index band_vectors = 2;
inline constexpr Index max_band_lines = band_vectors * max_lanes;

/// `pair_lines` takes whole cache lines of terms.
inline constexpr Index terms_paired_at_once = 32;

/// The exponent below which `settle` takes no product but zero.
inline constexpr int lowest_paired_product = -80;

/// The travel counts a sum as the next power of two if that is within this part of it.
inline constexpr int travel_margin_bits = 5;

struct Band {
  std::uint32_t* words = nullptr;
  /// The same terms as floats, one by one, for kernels without bf16 instructions.
  float* floats = nullptr;
  /// Of each line, the sum of the squares that the error bound needs.
  std::array<float, max_band_lines> norms{};
  /// Of each line, the least magnitude other than zero, as a bf16's bits less one.
  std::array<std::uint16_t, max_band_lines> smallest{};
};

/// The sums of one band's lines with another's. An estimate is within
/// `error_per_travel * travel + error_per_norms * row's norm * column's norm` of its sum.
struct BandProduct {
  const Band* left = nullptr;
  const Band* right = nullptr;
  Index rows = 0;
  Index columns = 0;
  Index terms = 0;  ///< Whole Tensor Core blocks.
  float error_per_travel = 0;
  float error_per_norms = 0;
  /// One for each line of the band. Either the rows' or the columns' are all zero.
  const float* row_biases = nullptr;
  const float* column_biases = nullptr;
  float* sums = nullptr;  ///< Rows are `sum_row_stride` apart, and have room for a whole band.
};

struct EstimateKernels {
  bool needs_floats;
  /// The Tensor Core's own error grows with the terms. Beyond these, summing the doubtful again
  /// takes longer than the exact kernels do. The proof of the bound holds up to 2^15.
  Index most_terms;

  /// Fills a band from `lines` runs of adjacent bf16s, `stride` apart.
  void (*pair_lines)(const std::uint16_t* from, Index stride, Index lines, Index terms,
                     std::uint32_t* words);
  /// Fills a band from an even number of rows, each with one term of every line.
  void (*pair_rows)(Block from, Index terms, std::uint32_t* words);
  /// Fills the rest of a band from its words. A block's largest exponent counts `largest_weight`
  /// times in the norms.
  void (*measure)(int block_size, float largest_weight, Index terms, Band& band);
  /// Writes sums that round to bf16 as the Tensor Core's do. False if an exact one is beyond it.
  bool (*settle)(const Arithmetic& arithmetic, const BandProduct& work);
};

}  // namespace amp_regress::internal
