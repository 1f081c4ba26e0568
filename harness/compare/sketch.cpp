#include "harness/compare/sketch.h"

#include <algorithm>
#include <cmath>

namespace amp_regress {
namespace {

// An error that all rows share adds up in the sums by column, even where the rows themselves cancel
// there. So those sums are held against at least this share of what equal rows would give.
constexpr double least_shared_part = 0.05;

double norm_over(std::size_t first, std::size_t count, auto value_at) {
  double squares = 0;
  for (std::size_t i = first; i < first + count; ++i) squares += value_at(i) * value_at(i);
  return std::sqrt(squares);
}

}  // namespace

double Sketch::size() const { return std::sqrt(squares); }

double Sketch::gap() const { return std::sqrt(gap_squares); }

double Sketch::norm_of_sums() const {
  return norm_over(0, length, [&](std::size_t i) { return sums.at(i); });
}

double Sketch::rounding() const { return std::ldexp(1, -fraction_bits - 1); }

void Sketch::add(const Sketch& other) {
  for (std::size_t i = 0; i < length; ++i) sums.at(i) += other.sums.at(i);
  squares += other.squares;
  gap_squares += other.gap_squares;
  count = other.width == 0 ? other.count : count + other.count;
  width = other.width;
  nonfinite += other.nonfinite;
  shapes = shapes * 31 + other.shapes;
  bits += other.bits;
  fraction_bits = std::max(fraction_bits, other.fraction_bits);
}

void Sketch::scale(double factor) {
  for (double& sum : sums) sum *= factor;
  squares *= factor * factor;
  gap_squares *= factor * factor;
}

std::optional<Distance> distance_between(const Sketch& a, const Sketch& b, bool in_order,
                                         double factor) {
  if (a.count != b.count || a.width != b.width) return std::nullopt;
  const auto difference = [&](std::size_t i) { return a.sums.at(i) - factor * b.sums.at(i); };
  const double size_b = std::abs(factor) * b.size();
  const double size = std::max(a.size(), size_b);
  if (a.width == 0) return Distance{norm_over(0, Sketch::length, difference), size};

  constexpr std::size_t half = Sketch::length / 2;
  const double rows = static_cast<double>(a.count) / static_cast<double>(a.width);
  const double shared = std::max({size, least_shared_part * size * std::sqrt(rows),
                                  norm_over(0, half, [&](std::size_t i) { return a.sums.at(i); })});
  double apart = shared > 0 ? norm_over(0, half, difference) * size / shared : 0;
  if (in_order && a.shapes == b.shapes) apart = std::max(apart, norm_over(half, half, difference));
  return Distance{std::max(apart, std::abs(a.size() - size_b)), size};
}

}  // namespace amp_regress
