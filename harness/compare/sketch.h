// What a trace keeps of a tensor, and how far two tensors are apart going by that alone.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

namespace amp_regress {

/// Eight sums of a tensor's values under fixed random weights: a count sketch. It is linear, and
/// the distance between two of them estimates the L2 distance between their tensors.
///
/// A parameter or its gradient is taken flat, with a weight for each value. An activation is taken
/// by rows: the first four sums weigh a value by its column alone, so they stay the same however
/// the rows are dealt out to micro-batches and ranks. The other four weigh it by its row too.
struct Sketch {
  static constexpr std::size_t length = 8;

  std::array<double, length> sums{};
  double squares = 0;      ///< Of the values.
  double gap_squares = 0;  ///< Of what the real values differ by from their twins in fp32.
  std::int64_t count = 0;
  std::int64_t width = 0;      ///< Of a row, and 0 in the flat layout.
  std::int64_t nonfinite = 0;  ///< Among the real values, other than masks.
  std::uint32_t shapes = 0;    ///< A digest of the shapes of all tensors in it.
  std::uint64_t bits = 0;      ///< A digest of the real values, whatever the order of their rows.
  int fraction_bits = 0;       ///< Of the narrowest of bf16, fp16 and fp32 that holds the values.

  [[nodiscard]] double size() const;
  [[nodiscard]] double gap() const;
  /// The norm that the sums suggest. Unlike `size`, it is that of the total of several tensors.
  [[nodiscard]] double norm_of_sums() const;
  /// The largest relative error of one rounding to its format.
  [[nodiscard]] double rounding() const;

  /// In the layout by rows `other` has more rows, and in the flat one it is another summand.
  void add(const Sketch& other);
  void scale(double factor);
};

/// The values of one tensor, in row-major order.
struct SketchInput {
  std::span<const float> exact;
  std::span<const float> real;  ///< Empty where they are the same.
  std::int64_t width = 0;       ///< 0 for the flat layout.
  std::int64_t first_row = 0;
  /// Values such as -1e4 and -inf count as 0. Each format has its own number for a mask.
  bool has_masks = false;
  /// A model's result may be a sum of log-probabilities. So of the values above -30,000, only those
  /// around -10,000 are taken for masks.
  bool is_result = false;
  bool in_full = true;  ///< Otherwise it only gets its sums and squares, in half the time.
};

Sketch sketch_of(const SketchInput& input);

/// An estimate of the L2 distance between two tensors, and the size to hold it against.
struct Distance {
  double apart = 0;
  double size = 0;

  [[nodiscard]] double relative() const { return apart == 0 ? 0 : apart / size; }
};

/// Empty for tensors that cannot be held against each other, as those with other padding cannot.
/// With `in_order`, rows that have changed places count too. `b` is multiplied by `factor` first.
std::optional<Distance> distance_between(const Sketch& a, const Sketch& b, bool in_order,
                                         double factor = 1);

}  // namespace amp_regress
