#include "harness/arithmetic/profile.h"

#include <gmock/gmock.h>

#include "tests/arithmetic/support.h"

namespace amp_regress {
namespace {

using enum Format;
using enum Operation;

Arithmetic used(std::string_view profile, Operation operation, Format input) {
  return arithmetic_for(*find_profile(profile), operation, input);
}

TEST(Profile, KeepsTheOrderThatGoldensRelyOn) {
  std::vector<std::string_view> names;
  for (const Profile& profile : profiles().first(7)) names.push_back(profile.name);
  EXPECT_THAT(names, testing::ElementsAre("a100", "gtx1660", "h100", "v100", "t4", "ada", "b200"));
  EXPECT_EQ(find_profile("a10"), nullptr);
}

TEST(Profile, UsesTensorCoresForTheFormatsThatTheyTake) {
  EXPECT_EQ(used("a100", matrix_product, fp16), (Arithmetic{fp16, fp32, 8, 24, -132}));
  EXPECT_EQ(used("t4", convolution, fp16), (Arithmetic{fp16, fp32, 8, 24, -132}));
  EXPECT_EQ(used("ada", convolution, tf32), (Arithmetic{tf32, fp32, 4, 24, -132}));
  EXPECT_EQ(used("h100", convolution, bf16), (Arithmetic{bf16, fp32, 16, 25, -133}));
  EXPECT_EQ(used("b200", matrix_product, tf32), (Arithmetic{tf32, fp32, 8, 25, -133}));
  EXPECT_EQ(instruction("v100", fp16, fp16), (Arithmetic{fp16, fp16, 4, 23, -19}));
}

TEST(Profile, UsesTheChainForTheRest) {
  EXPECT_EQ(used("h100", matrix_product, fp32), (Arithmetic{fp32, fp32}));
  EXPECT_EQ(used("v100", matrix_product, bf16), (Arithmetic{bf16, fp32}));
  EXPECT_EQ(used("t4", convolution, tf32), (Arithmetic{fp32, fp32}));
  EXPECT_EQ(used("a100", depthwise_convolution, fp16), (Arithmetic{fp16, fp32}));
  EXPECT_EQ(used("a100", depthwise_convolution, tf32), (Arithmetic{fp32, fp32}));
}

TEST(Profile, OnlyTheGtx1660SumsInFp16AndOnlyInConvolutions) {
  for (const Profile& profile : profiles()) {
    EXPECT_EQ(arithmetic_for(profile, convolution, fp16).accumulator,
              profile.name == "gtx1660" ? fp16 : fp32);
    EXPECT_EQ(arithmetic_for(profile, convolution, bf16).accumulator, fp32);
    EXPECT_EQ(arithmetic_for(profile, matrix_product, fp16).accumulator, fp32);
    EXPECT_EQ(arithmetic_for(profile, depthwise_convolution, fp16).accumulator, fp32);
  }
}

TEST(Profile, HasTf32FromAmpereOn) {
  for (const Profile& profile : profiles()) {
    EXPECT_EQ(instruction_arithmetic(profile, tf32, fp32).has_value(),
              profile.capability.major >= 8)
        << profile.name;
    EXPECT_EQ(instruction_arithmetic(profile, bf16, fp16), std::nullopt);
    EXPECT_EQ(instruction_arithmetic(profile, bf16, bf16), std::nullopt);
  }
}

TEST(Profile, DescribesAnArithmetic) {
  EXPECT_EQ(describe(instruction("a100", fp16)),
            "fp16 inputs, fp32 sums, blocks of 8 with 24 fraction bits");
  EXPECT_EQ(describe(instruction("gtx1660", fp16, fp16)),
            "fp16 inputs, fp16 sums, a chain of fused multiply-adds");
}

}  // namespace
}  // namespace amp_regress
