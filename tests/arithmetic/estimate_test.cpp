// A product for a bf16 result may hold other sums than the Tensor Core's, but must round alike.
#include <algorithm>
#include <bit>
#include <cmath>

#include "harness/arithmetic/reference.h"
#include "tests/arithmetic/support.h"

namespace amp_regress {
namespace {

using Index = std::int64_t;
using enum Format;

/// `b` is kept transposed.
struct LinearLayer {
  Arithmetic arithmetic;
  Index rows = 0;
  Index columns = 0;
  Index terms = 0;
  std::vector<float> a{};
  std::vector<float> b{};
  std::vector<float> bias{};
  bool a_is_stored_by_term = false;

  [[nodiscard]] std::vector<float> exact_sums() const {
    std::vector<float> sums(rows * columns);
    for (Index at = 0; at < rows * columns; ++at) {
      sums[at] = reference_dot(arithmetic, std::span(a).subspan(at / columns * terms, terms),
                               std::span(b).subspan(at % columns * terms, terms), 0);
    }
    return sums;
  }

  [[nodiscard]] std::vector<float> sums_for_bf16() const {
    const Stored left(a, bf16);
    const Stored right(b, bf16);
    std::vector<float> sums(rows * columns, 12345);
    matmul(arithmetic, {left.elements(), rows, terms, terms, 1},
           {right.elements(), terms, columns, 1, terms}, sums.data(), Start::zero,
           {.rounds_to_bf16 = true});
    return sums;
  }

  [[nodiscard]] std::vector<float> results() const {
    const Format format = arithmetic.input;
    std::vector<float> stored = a;
    for (Index at = 0; a_is_stored_by_term && at < rows * terms; ++at) {
      stored[(at % terms * rows) + (at / terms)] = a[at];
    }
    const Stored left(stored, format);
    const Stored right(b, format);
    std::vector<std::uint16_t> bits(rows * columns, 12345);
    rounded_matmul(arithmetic,
                   {left.elements(), rows, terms, a_is_stored_by_term ? 1 : terms,
                    a_is_stored_by_term ? rows : 1},
                   {right.elements(), terms, columns, 1, terms},
                   {bits.data(), format, bias.empty() ? nullptr : bias.data()});
    std::vector<float> values(bits.size());
    for (std::size_t i = 0; i < bits.size(); ++i) {
      values[i] = decode(format, bits[i]);
      EXPECT_EQ(bits[i], encode(format, values[i])) << "every target writes the same NaN";
    }
    return values;
  }

  [[nodiscard]] std::vector<float> rounded(std::vector<float> sums) const {
    for (Index at = 0; at < rows * columns; ++at) {
      sums[at] =
          round_to(arithmetic.input, bias.empty() ? sums[at] : sums[at] + bias[at % columns]);
    }
    return sums;
  }

  [[nodiscard]] testing::AssertionResult rounds_as_the_reference() const {
    const std::vector<float> expected = rounded(exact_sums());
    auto result = testing::AssertionSuccess();
    on_every_target([&](const std::string& target) {
      if (result) result = same_values(results(), expected) << " on " << target;
    });
    return result << " with " << describe(arithmetic);
  }
};

LinearLayer filled(LinearLayer layer, std::mt19937_64& random, Flavour a, Flavour b) {
  layer.a = random_values(random, a, layer.arithmetic.input, layer.rows * layer.terms);
  layer.b = random_values(random, b, layer.arithmetic.input, layer.columns * layer.terms);
  return layer;
}

class Estimates : public testing::TestWithParam<const char*> {
 protected:
  Arithmetic arithmetic_ = instruction(GetParam(), bf16);
};

TEST_P(Estimates, RoundAsTheReference) {
  check_property(120, [&] {
    std::mt19937_64 random(choose("seed", 0, 1 << 30));
    const Flavour a = choose_flavour("flavour of a");
    const Flavour b = choose("flavours differ", 0, 1) == 1 ? choose_flavour("flavour of b") : a;
    LinearLayer layer = filled(
        {arithmetic_, choose("rows", 12, 40), choose("columns", 12, 40), choose("terms", 1, 300)},
        random, a, b);
    layer.a_is_stored_by_term = choose("a is stored by term", 0, 1) == 1;
    if (choose("has a bias", 0, 1) == 1) {
      layer.bias = random_values(random, choose_flavour("flavour of bias"), bf16, layer.columns);
    }
    return layer.rounds_as_the_reference();
  });
}

TEST_P(Estimates, ResultsOfAnySizeAndEitherFormatRoundAsTheReference) {
  check_property(300, [&] {
    std::mt19937_64 random(choose("seed", 0, 1 << 30));
    const Format format = choose("is fp16", 0, 1) == 1 ? fp16 : bf16;
    const Flavour flavour = choose_flavour("flavour");
    LinearLayer layer = filled({instruction(GetParam(), format), choose("rows", 1, 20),
                                choose("columns", 1, 40), choose("terms", 1, 20)},
                               random, flavour, flavour);
    if (choose("has a bias", 0, 1) == 1) {
      layer.bias = random_values(random, choose_flavour("flavour of bias"), format, layer.columns);
    }
    return layer.rounds_as_the_reference();
  });
}

TEST_P(Estimates, FindTheBiasInEveryRegionEitherWayRound) {
  std::mt19937_64 random(0);
  for (const auto& [rows, columns] : {std::pair{16, 601}, {600, 13}, {280, 270}}) {
    LinearLayer layer =
        filled({arithmetic_, rows, columns, 40}, random, Flavour::ordinary, Flavour::ordinary);
    // It cancels the first row's sums, whose last bits then show.
    const std::vector<float> sums = layer.exact_sums();
    for (Index i = 0; i < columns; ++i) layer.bias.push_back(-sums[i]);
    EXPECT_TRUE(layer.rounds_as_the_reference());
  }
}

// After a sum of one, each product is just below what the Tensor Core keeps, so it drops them all.
TEST_P(Estimates, AllowForTheGreatestLoss) {
  constexpr Index terms = 2048;
  constexpr Index side = 32;
  LinearLayer layer{arithmetic_, side, side, terms, {}, std::vector<float>(side * terms, 1)};
  layer.a.assign(side * terms, std::ldexp(255.0F / 256, -arithmetic_.fraction_bits));
  for (Index row = 0; row < side; ++row) {
    layer.a[row * terms] = 1;
    layer.a[(row * terms) + 1] = row < 8 ? 0x1p-8F - std::ldexp(static_cast<float>(row), -16) : 0;
  }
  EXPECT_TRUE(layer.rounds_as_the_reference());
}

/// Every block of every line is alike. The biases put a rounding boundary at `step` times each
/// column's number.
LinearLayer repeated(const Arithmetic& arithmetic, std::span<const float> a,
                     std::span<const float> b, Index blocks, float boundary, float step) {
  constexpr Index side = 32;
  LinearLayer layer{arithmetic, side, side, blocks * arithmetic.block_size};
  for (Index i = 0; i < side * blocks; ++i) {
    layer.a.insert(layer.a.end(), a.begin(), a.end());
    layer.b.insert(layer.b.end(), b.begin(), b.end());
  }
  for (Index i = 0; i < side; ++i) layer.bias.push_back(boundary - (step * static_cast<float>(i)));
  return layer;
}

// Two products that cancel set E, so the Tensor Core drops the others, which the estimate keeps.
TEST_P(Estimates, AllowForProductsThatSetTheExponent) {
  std::vector a(arithmetic_.block_size - 2, 255 * 0x1p-15F);
  std::vector b(a.size(), std::ldexp(1.0F, 17 - arithmetic_.fraction_bits));
  a.insert(a.end(), {32, -32});
  b.insert(b.end(), {32, 32});
  EXPECT_TRUE(repeated(arithmetic_, a, b, 32, 16.0625F, 0x1p-11F).rounds_as_the_reference());
}

// Each small product is half a place of the first, so the estimate drops them, and the last
// cancels.
TEST_P(Estimates, AllowForTheirOwnRounding) {
  std::vector a(arithmetic_.block_size, 0x1p-24F);
  a.front() = 1;
  a.back() = -1;
  const std::vector b(a.size(), 1.0F);
  EXPECT_TRUE(repeated(arithmetic_, a, b, 1, 0x1.01p-10F, 0x1p-25F).rounds_as_the_reference());
}

TEST_P(Estimates, HoldForTheLongestSumsThatTheyTake) {
  std::mt19937_64 random(0);
  LinearLayer layer =
      filled({arithmetic_, 12, 17, 16384}, random, Flavour::ordinary, Flavour::ordinary);
  // Products of one sign make the Tensor Core's errors add up.
  for (Index at = 0; at < 6 * layer.terms; ++at) {
    layer.a[at] = std::abs(layer.a[at]);
    layer.b[at] = std::abs(layer.b[at]);
  }
  EXPECT_TRUE(layer.rounds_as_the_reference());
}

TEST_P(Estimates, SettleMostOrdinarySums) {
  std::mt19937_64 random(0);
  const LinearLayer layer =
      filled({arithmetic_, 24, 32, 512}, random, Flavour::ordinary, Flavour::ordinary);
  const std::vector<float> exact = layer.exact_sums();
  on_every_target([&](const std::string& target) {
    const std::vector<float> sums = layer.sums_for_bf16();
    Index estimated = 0;
    for (std::size_t i = 0; i < sums.size(); ++i) estimated += sums[i] != exact[i] ? 1 : 0;
    if (target.starts_with("avx")) {
      EXPECT_GT(2 * estimated, std::ssize(sums)) << target;
    }
  });
}

INSTANTIATE_TEST_SUITE_P(TensorCores, Estimates, testing::Values("a100", "h100"));

}  // namespace
}  // namespace amp_regress
