// Every value of every traced op passes through these loops. The weights are part of the stored
// format, so they never change.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "harness/compare/sketch.h"
#include "harness/io/digest.h"

namespace amp_regress {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Words = std::int32_t __attribute__((vector_size(16)));

// Sums run in fp32 over this many values, and go on in fp64.
constexpr std::int64_t piece_length = 512;
constexpr float infinity = std::numeric_limits<float>::infinity();
// The smallest usual mask is -10,000, and scores may have been added to it.
constexpr float highest_mask = -5000;

// Of either sign, never near 0, and with a mean square of 1. The mixing is SplitMix64's.
double weight_at(std::uint64_t index) {
  std::uint64_t word = (index + 1) * 0x9e3779b97f4a7c15U;
  word = (word ^ (word >> 30U)) * 0xbf58476d1ce4e5b9U;
  word = (word ^ (word >> 27U)) * 0x94d049bb133111ebU;
  word ^= word >> 31U;
  const double size = 0.5 + static_cast<double>(word >> 48U) / 65536;
  return ((word & 1U) != 0 ? 0.96 : -0.96) * size;
}

const std::array<float, piece_length>& column_weights() {
  static const auto weights = [] {
    std::array<float, piece_length> all{};
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<float>(weight_at(~i));
    return all;
  }();
  return weights;
}

Floats four_at(const float* values) {
  Floats four;
  std::memcpy(&four, values, sizeof four);
  return four;
}

struct Masks {
  float highest;
  bool is_result;
};

Words within(Floats values, Masks masks) {
  const Words is_sum = (values > -30000) & ((values > -9500) | (values < -10500));
  return ((values > masks.highest) | (masks.is_result ? is_sum : Words{})) & (values < infinity);
}

Floats kept(Floats values, Words flags) {
  return std::bit_cast<Floats>(std::bit_cast<Words>(values) & flags);
}

double total_of(Floats four) { return double{four[0]} + four[1] + four[2] + four[3]; }

struct Piece {
  std::array<Floats, 2> sums{};
  std::array<Floats, 2> squares{};
  Floats gap_squares{};
  Words used_bits{};
  Words nonfinite{};  // Each counts as -1.

  template <bool InFull, bool Sifts>
  void take(const float* exact, const float* real, const float* weights, Masks masks) {
    const auto usual = [=](Floats four) { return Sifts ? within(four, masks) : ~Words{}; };
    for (std::size_t half = 0; half < 2; ++half) {
      const Floats raw = four_at(exact + 4 * half);
      const Floats values = kept(raw, usual(raw));
      sums[half] += values * four_at(weights + 4 * half);
      squares[half] += values * values;
      if constexpr (InFull) {
        const Floats ours = four_at(real + 4 * half);
        const Words is_usual = usual(ours);
        const Floats gap = kept(ours - values, is_usual & usual(raw));
        gap_squares += gap * gap;
        used_bits |= std::bit_cast<Words>(values);
        nonfinite += ~is_usual & ~((ours <= masks.highest) & (masks.highest > -infinity ? -1 : 0));
      }
    }
  }
};

template <bool InFull, bool Sifts>
Piece sums_over(const float* exact, const float* real, std::int64_t count, Masks masks) {
  const float* const weights = column_weights().data();
  Piece piece;
  std::int64_t at = 0;
  for (; at + 8 <= count; at += 8) {
    piece.take<InFull, Sifts>(exact + at, real + at, weights + at, masks);
  }
  if (at < count) {
    std::array<std::array<float, 8>, 2> rest{};
    std::copy(exact + at, exact + count, rest[0].begin());
    std::copy(real + at, real + count, rest[1].begin());
    piece.take<InFull, Sifts>(rest[0].data(), rest[1].data(), weights + at, masks);
  }
  return piece;
}

// Sifting out masks and NaNs takes half of the time, and the squares tell if there may be any.
template <bool InFull>
Piece piece_of(const float* exact, const float* real, std::int64_t count, Masks masks) {
  const Piece piece = sums_over<InFull, false>(exact, real, count, masks);
  const double squares = total_of(piece.squares[0] + piece.squares[1] + piece.gap_squares);
  return 2 * squares < double{masks.highest} * masks.highest
             ? piece
             : sums_over<InFull, true>(exact, real, count, masks);
}

std::uint64_t bits_of(const float* values, std::int64_t count) {
  return digest_of({reinterpret_cast<const char*>(values), count * sizeof(float)});
}

int fraction_bits_in(Words used) {
  const int unused = std::countr_zero(static_cast<unsigned>(used[0] | used[1] | used[2] | used[3]));
  return unused >= 16 ? 7 : unused >= 13 ? 10 : 23;
}

void add_sums(Sketch& sketch, const Piece& piece, double weight, double row_weight) {
  const bool is_flat = sketch.width == 0;
  for (std::size_t lane = 0; lane < 4; ++lane) {
    const double low = weight * piece.sums[0][lane];
    const double high = weight * piece.sums[1][lane];
    sketch.sums[lane] += is_flat ? low : low + high;
    sketch.sums[lane + 4] += is_flat ? high : row_weight * (low - high);
    sketch.nonfinite -= piece.nonfinite[lane];
  }
}

template <bool InFull>
Sketch scanned(const SketchInput& input) {
  const auto count = std::ssize(input.exact);
  const bool is_flat = input.width == 0;
  const std::int64_t width = is_flat ? count : input.width;
  const float* const real = (input.real.empty() ? input.exact : input.real).data();
  const Masks masks{input.has_masks ? highest_mask : -infinity, input.is_result};
  Sketch sketch{.count = count, .width = input.width};
  Words used_bits{};
  for (std::int64_t start = 0, row = input.first_row; start < count; start += width, ++row) {
    const double row_weight = weight_at(row + (std::uint64_t{1} << 62U));
    for (std::int64_t column = 0; column < width; column += piece_length) {
      const Piece piece = piece_of<InFull>(&input.exact[start + column], real + start + column,
                                           std::min(piece_length, width - column), masks);
      const double weight = column == 0 ? 1 : weight_at(column);
      add_sums(sketch, piece, weight, row_weight);
      sketch.squares += total_of(piece.squares[0] + piece.squares[1]);
      if constexpr (InFull) {
        sketch.gap_squares += total_of(piece.gap_squares);
        used_bits |= piece.used_bits;
      }
    }
    if constexpr (InFull) sketch.bits += bits_of(real + start, width);
  }
  sketch.fraction_bits = InFull ? fraction_bits_in(used_bits) : 23;
  return sketch;
}

}  // namespace

Sketch sketch_of(const SketchInput& input) {
  return input.in_full ? scanned<true>(input) : scanned<false>(input);
}

}  // namespace amp_regress
