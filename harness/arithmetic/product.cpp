#include "harness/arithmetic/product.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "harness/arithmetic/estimated_product.h"
#include "harness/arithmetic/float_mode.h"
#include "harness/arithmetic/scratch.h"
#include "harness/arithmetic/threads.h"

namespace amp_regress::internal {
namespace {

// The sums of one region, and the strips that feed them, stay in the second-level cache.
constexpr Index region_strips = 44;
constexpr Index max_region_rows = region_strips * strip_rows;
constexpr Index max_region_columns = 256;
static_assert(std::max({max_region_rows, max_region_columns, tile_depth}) <= max_region_side);
static_assert(max_region_columns <= std::min(sum_row_stride, estimated_side));
static_assert(tile_depth == promotion_interval, "the kernels promote at the end of each tile");

struct Buffers {
  float* sums;
  float* strips;
  std::uint32_t* strip_exponents;
  float* panel;
  std::uint32_t* panel_exponents;
};

Buffers thread_buffers() {
  constexpr Index sums_size = max_region_rows * sum_row_stride;
  constexpr Index strips_size = max_region_rows * tile_depth;
  constexpr Index panel_vector_size = tile_depth * max_lanes;
  thread_local Scratch<float> values;
  thread_local Scratch<std::uint32_t> exponents;
  float* const floats =
      values.reserve(sums_size + strips_size + (panel_vectors * panel_vector_size));
  std::uint32_t* const words = exponents.reserve(strips_size + panel_vector_size + exponent_slack);
  return {.sums = floats,
          .strips = floats + sums_size,
          .strip_exponents = words,
          .panel = floats + sums_size + strips_size,
          .panel_exponents = words + strips_size};
}

void check(const Arithmetic& arithmetic) {
  const bool formats_match =
      arithmetic.accumulator == Format::fp32 ||
      (arithmetic.accumulator == Format::fp16 && arithmetic.input == Format::fp16);
  // Within these limits, a block's total is exact in a double.
  const bool blocks_fit = arithmetic.block_size > 0 && arithmetic.block_size <= tile_depth &&
                          arithmetic.fraction_bits >= 0 && arithmetic.fraction_bits <= 40 &&
                          arithmetic.lowest_exponent >= -300 && arithmetic.lowest_exponent <= 0;
  const bool is_plain =
      !arithmetic.short_sum_bits && !arithmetic.promotes && !arithmetic.other_input;
  const bool is_fp8_instruction = is_fp8(arithmetic.input) && is_fp8(arithmetic.right_input()) &&
                                  blocks_fit && tile_depth % arithmetic.block_size == 0 &&
                                  arithmetic.sum_bits() >= 0 && arithmetic.sum_bits() <= 23;
  if (!formats_match || (arithmetic.block_size != 0 && !blocks_fit) ||
      !(is_plain || is_fp8_instruction)) {
    throw std::invalid_argument(fmt::format("cannot compute with {} and lowest exponent {}",
                                            describe(arithmetic), arithmetic.lowest_exponent));
  }
}

/// Adds terms `first_term` to `first_term + terms` to each sum of a region.
void add_terms(const Kernels& vector, const Arithmetic& arithmetic, const Operand& a,
               const Operand& b, const Region& region, Index first_term, Index terms,
               const Buffers& buffers) {
  const bool in_blocks = arithmetic.block_size > 0;
  const Index depth = in_blocks ? round_up(terms, arithmetic.block_size) : terms;
  const Index rows = round_up(region.rows, 2);
  const Index strip_count = ceil_div(rows, strip_rows);
  const auto rows_of = [&](Index strip) {
    return std::min(strip_rows, rows - (strip * strip_rows));
  };

  const Block left{.data = buffers.strips, .stride = tile_depth};
  read(vector, a, {region.first_row, region.rows, first_term, terms}, arithmetic.input, left);
  pad(left, region.rows, terms, rows, in_blocks ? round_up(depth, vector.lanes) : depth);
  std::array<Packed, region_strips> strips;
  for (Index strip = 0; strip < strip_count; ++strip) {
    strips[strip].values = buffers.strips + (strip * strip_rows * tile_depth);
    strips[strip].exponents = buffers.strip_exponents + (strip * strip_rows * tile_depth);
    if (in_blocks) vector.measure_strip(arithmetic.input, rows_of(strip), depth, strips[strip]);
  }

  const Block right{.data = buffers.panel, .stride = panel_vectors * vector.lanes};
  const Format right_format = arithmetic.right_input();
  Tile tile;
  tile.panel.values = buffers.panel;
  tile.panel.exponents = buffers.panel_exponents;
  tile.depth = depth;
  for (Index column = 0; column < region.columns; column += right.stride) {
    const Index columns = std::min(right.stride, region.columns - column);
    tile.vectors = ceil_div(columns, vector.lanes);
    read(vector, b, {first_term, terms, region.first_column + column, columns}, right_format,
         right);
    pad(right, terms, columns, depth, tile.vectors * vector.lanes);
    if (in_blocks) vector.measure_panel(right_format, tile.vectors, depth, tile.panel);
    for (Index strip = 0; strip < strip_count; ++strip) {
      tile.strip = strips[strip];
      tile.rows = rows_of(strip);
      tile.sums = buffers.sums + (strip * strip_rows * sum_row_stride) + column;
      vector.multiply(arithmetic, tile);
    }
  }
}

bool may_estimate(const Kernels& vector, const Arithmetic& arithmetic, const Operand& a,
                  const Operand& b, const Result& result, Start start) {
  return result.use.rounds_to_bf16 && start == Start::zero &&
         suits_estimates(vector, arithmetic, a.rows(), b.columns(), a.columns());
}

void multiply_region(const Kernels& vector, const Arithmetic& arithmetic, const Operand& a,
                     const Operand& b, const Result& result, Start start, const Region& region) {
  const FloatMode mode(FloatMode::Kind::standard);
  if (may_estimate(vector, arithmetic, a, b, result, start) &&
      try_estimates(vector, arithmetic, a, b, result, region)) {
    return;
  }
  const Buffers buffers = thread_buffers();
  const Block sums{.data = buffers.sums, .stride = sum_row_stride};
  const Operand previous{
      .elements = {.data = result.data}, .layout = result.layout, .transposed = result.transposed};
  const Index step = tile_depth - (tile_depth % std::max(arithmetic.block_size, 1));
  if (start == Start::output) read(vector, previous, region, arithmetic.accumulator, sums);
  pad(sums, start == Start::output ? region.rows : 0, region.columns, round_up(region.rows, 2),
      round_up(region.columns, vector.lanes));
  for (Index term = 0; term < a.columns(); term += step) {
    add_terms(vector, arithmetic, a, b, region, term, std::min(step, a.columns() - term), buffers);
  }
  write(vector, sums, result, region);
}

/// Cuts a result into regions.
struct Grid {
  Index rows;
  Index columns;
  Index region_rows = max_region_rows;
  Index region_columns = max_region_columns;

  [[nodiscard]] Index across() const { return ceil_div(columns, region_columns); }
  [[nodiscard]] Index size() const { return ceil_div(rows, region_rows) * across(); }

  [[nodiscard]] Region operator[](Index index) const {
    const Index row = index / across() * region_rows;
    const Index column = index % across() * region_columns;
    return {.first_row = row,
            .rows = std::min(region_rows, rows - row),
            .first_column = column,
            .columns = std::min(region_columns, columns - column)};
  }
};

/// Smaller regions read the operands more often, but keep more threads busy.
Grid grid_for(Index rows, Index columns, Index threads, bool estimates) {
  constexpr Index panel_columns = panel_vectors * max_lanes;
  constexpr Index fewest_rows = 4 * strip_rows;
  const Index row_step = estimates ? max_lanes : strip_rows;
  Grid grid{.rows = rows, .columns = columns};
  if (estimates) grid.region_rows = estimated_side;
  while (threads > 1 && grid.size() < 2 * threads) {
    const Index height = std::min(rows, grid.region_rows);
    const Index width = std::min(columns, grid.region_columns);
    if (width > std::max(panel_columns, height)) {
      grid.region_columns = round_up(ceil_div(width, 2), panel_columns);
    } else if (height > fewest_rows) {
      grid.region_rows = round_up(ceil_div(height, 2), row_step);
    } else {
      break;
    }
  }
  return grid;
}

/// With `b`'s columns along the lanes.
void multiply_as_given(const Kernels& vector, const Arithmetic& arithmetic, const Operand& a,
                       const Operand& b, const Result& result, Start start) {
  const int threads =
      threads_for(static_cast<double>(a.rows() * b.columns()) * static_cast<double>(a.columns()));
  const Grid grid = grid_for(a.rows(), b.columns(), threads,
                             may_estimate(vector, arithmetic, a, b, result, start));
  share_out(grid.size(), threads, [&](Index index) {
    multiply_region(vector, arithmetic, a, b, result, start, grid[index]);
  });
}

Arithmetic with_operands_swapped(Arithmetic arithmetic) {
  if (arithmetic.other_input) std::swap(arithmetic.input, *arithmetic.other_input);
  return arithmetic;
}

/// Roughly, in cycles: the arithmetic with its idle lanes, and the transposing.
double cost_as_given(const Kernels& vector, const Arithmetic& arithmetic, const Operand& a,
                     const Operand& b, const Result& result) {
  constexpr double per_transposed_element = 0.4;
  const bool is_native = arithmetic.block_size == 0 && arithmetic.accumulator == Format::fp32;
  const auto rows = static_cast<double>(round_up(a.rows(), 2));
  const auto columns = static_cast<double>(b.columns());
  const auto terms = static_cast<double>(a.columns());
  const auto vectors = static_cast<double>(ceil_div(b.columns(), vector.lanes));
  // Each row also pays for its broadcast and its exponents, however few vectors share them.
  const double per_row = is_native ? (0.5 * vectors) + 0.25 : (2.7 * vectors) + 1;
  const double transposed = (reads_across(a) ? rows * terms : 0) +
                            (reads_across(b) ? terms * columns : 0) +
                            (result.transposed ? rows * columns : 0);
  return (rows * terms * per_row) + (per_transposed_element * transposed);
}

}  // namespace

void multiply(const Arithmetic& arithmetic, const Operand& a, const Operand& b,
              const Result& result, Start start) {
  check(arithmetic);
  const Kernels& vector = kernels();
  // Products commute, so the transposed problem has the same bits. Estimates pack both operands
  // alike, so for them only the result matters, unless it is narrow.
  const bool only_result_matters = may_estimate(vector, arithmetic, a, b, result, start) &&
                                   std::min(a.rows(), b.columns()) > vector.lanes;
  if (only_result_matters
          ? !result.transposed
          : cost_as_given(vector, arithmetic, a, b, result) <=
                cost_as_given(vector, arithmetic, transpose(b), transpose(a), transpose(result))) {
    multiply_as_given(vector, arithmetic, a, b, result, start);
  } else {
    multiply_as_given(vector, with_operands_swapped(arithmetic), transpose(b), transpose(a),
                      transpose(result), start);
  }
}

}  // namespace amp_regress::internal
