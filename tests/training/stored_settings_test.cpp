// Goldens store these words and are named after these GPUs, so a change makes users' goldens stale.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "harness/arithmetic/profile.h"
#include "harness/training/loss_scaling.h"
#include "harness/training/optimizer.h"

namespace amp_regress {
namespace {

TEST(StoredSettings, OfTheArithmetic) {
  const Profile& a100 = *find_profile("a100");
  EXPECT_EQ(describe(*instruction_arithmetic(a100, Format::tf32, Format::fp32)),
            "tf32 inputs, fp32 sums, blocks of 4 with 24 fraction bits");
  EXPECT_EQ(describe(*instruction_arithmetic(a100, Format::fp32, Format::fp32)),
            "fp32 inputs, fp32 sums, a chain of fused multiply-adds");
}

TEST(StoredSettings, OfTheOptimizers) {
  EXPECT_EQ(describe(OptimizerOptions{.learning_rate = 0.5, .momentum = 0.9}),
            "SGD(lr=0.5, momentum=0.9, weight_decay=0)");
  const std::string rest = "(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0";
  EXPECT_EQ(describe(OptimizerOptions{.algorithm = Algorithm::adam}), "Adam" + rest + ")");
  EXPECT_EQ(describe(OptimizerOptions{.algorithm = Algorithm::radam}), "RAdam" + rest + ")");
  EXPECT_EQ(
      describe(OptimizerOptions{.algorithm = Algorithm::adamw, .bf16_stochastic_round = true}),
      "AdamW" + rest + ", bf16_stochastic_round=True)");
}

TEST(StoredSettings, OfTheScalers) {
  const auto text = [](Scaler kind, const ScalingOptions& options = {}) {
    return LossScaling(kind, options, at::kCPU).describe();
  };
  const std::string dynamic =
      "GradScaler(init_scale=65536, growth_factor=2, backoff_factor=0.5, growth_interval=2000)";
  EXPECT_EQ(text(Scaler::off), "off");
  EXPECT_EQ(text(Scaler::fixed), "1024, divided out");
  EXPECT_EQ(text(Scaler::fixed, {.divide_static_scale_out = false}), "1024, never divided out");
  EXPECT_EQ(text(Scaler::dynamic), dynamic);
  EXPECT_EQ(text(Scaler::twice), "2 x " + dynamic);
}

// A shared golden is named after the first GPU with its arithmetic, so new ones go last.
TEST(StoredSettings, TheOrderOfTheGpus) {
  std::string names;
  for (const Profile& profile : profiles()) names += std::string(profile.name) + ' ';
  EXPECT_THAT(names, testing::StartsWith("a100 gtx1660 h100 v100 t4 ada b200 "));
}

}  // namespace
}  // namespace amp_regress
