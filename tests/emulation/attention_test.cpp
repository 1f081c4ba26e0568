#include <numbers>

#include "harness/emulation/autocast.h"
#include "tests/emulation/support.h"

namespace amp_regress::test {
namespace {

at::Tensor attend(const Tensors& x, const std::optional<at::Tensor>& mask = {},
                  double dropout = 0) {
  return at::scaled_dot_product_attention(x[0], x[1], x[2], mask, dropout);
}

const std::vector<std::vector<std::int64_t>> heads{{2, 4, 5, 8}, {2, 4, 7, 8}, {2, 4, 7, 8}};

const std::vector<Case> attention_routes{
    {"plain", heads, [](const Tensors& x) { return attend(x); }},
    {"unbatched", {{5, 8}, {7, 8}, {7, 6}}, [](const Tensors& x) { return attend(x); }},
    {"shared_keys",
     {{2, 4, 5, 8}, {1, 1, 7, 8}, {1, 1, 7, 6}},
     [](const Tensors& x) { return attend(x); }},
    {"strided",
     {{2, 5, 4, 8}, {2, 7, 4, 8}, {2, 7, 4, 8}},
     [](const Tensors& x) {
       return attend({x[0].transpose(1, 2), x[1].transpose(1, 2), x[2].transpose(1, 2)});
     }},
    {"causal_and_scaled", heads,
     [](const Tensors& x) {
       return at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, true, 0.2);
     }},
    {"mask_with_an_empty_row", heads,
     [](const Tensors& x) { return attend(x, at::ones({5, 7}, at::kBool).tril(-1)); }},
    {"learned_bias",
     {heads[0], heads[1], heads[2], {4, 5, 7}},
     [](const Tensors& x) { return attend(x, x[3]); }},
    {"grouped_queries",
     {{2, 4, 5, 8}, {2, 2, 7, 8}, {2, 2, 7, 8}},
     [](const Tensors& x) {
       return at::scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, false, {}, true);
     }},
    {"empty_batch",
     {{0, 4, 5, 8}, {0, 4, 7, 8}, {0, 4, 7, 6}},
     [](const Tensors& x) { return attend(x) + x[0].sum() + x[1].sum() + x[2].sum(); }},
    {"narrow_values",
     {heads[0], heads[1], {2, 4, 7, 6}},
     [](const Tensors& x) { return attend(x); }},
};

class AttentionRoute : public testing::TestWithParam<Case> {};

TEST_P(AttentionRoute, MatchesFp64) {
  expect_close_to_fp64(GetParam().function, inputs_of(GetParam().shapes));
}

INSTANTIATE_TEST_SUITE_P(All, AttentionRoute, testing::ValuesIn(attention_routes));

TEST(Attention, ScoresPastTheFp16LimitStayFinite) {
  const DeviceScope device = on("a100");
  const Autocast amp(at::kCPU, at::kHalf);
  const at::Tensor large = at::full({1, 1, 2, 64}, 200.0);
  EXPECT_TRUE(same_bits(attend({large, large, large}), large.to(at::kHalf)));
}

// The first key's score is 2^20 - 2^20 + 2^-5, which only a block with 25 fraction bits sees.
TEST(Attention, ScoresComeFromTheGpusTensorCoresWithAndWithoutDropout) {
  const auto head = [](const at::Tensor& rows) {
    return at::pad(rows, {0, 8 - rows.size(1)}).view({1, 1, -1, 8}).to(at::kHalf);
  };
  const Tensors inputs{head(at::tensor({0x1p15, -0x1p15, 0x1p-5}).view({1, 3})),
                       head(at::tensor({32.0, 32.0, 1.0, 0.0, 0.0, 0.0}).view({2, 3})),
                       head(at::tensor({1.0, -1.0}).view({2, 1}))};
  for (const double dropout : {0.0, 1e-9}) {
    for (const auto& [gpu, expected] :
         {std::pair{"a100", 0.0}, {"h100", 0x1p-7 / std::numbers::sqrt2}}) {
      const DeviceScope device = on(gpu);
      EXPECT_NEAR(attend(inputs, {}, dropout).sum().item<double>(), expected, expected / 20) << gpu;
    }
  }
}

}  // namespace
}  // namespace amp_regress::test
