// The scaler and the checkpoints, in a LibTorch loop without the harness.
#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <unistd.h>

#include <filesystem>
#include <type_traits>
#include <vector>

#include "harness/io/input_error.h"
#include "harness/training/loop_checkpoint.h"

namespace amp_regress {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(GradScalerWithOptimizers, SkipsOnlyTheOptimizerThatOverflowed) {
  const at::Tensor sound = at::zeros({1}).requires_grad_();
  const at::Tensor steep = at::zeros({1}).requires_grad_();
  torch::optim::SGD first({steep}, 1);
  torch::optim::SGD second({sound}, 1);
  GradScaler scaler(at::kCPU);

  scaler.scale((3 * sound + 1e35 * steep).sum()).backward();
  EXPECT_FALSE(scaler.step(first));
  scaler.unscale(second);
  EXPECT_EQ(sound.grad().item<double>(), 3);
  EXPECT_THROW(scaler.unscale(second), c10::Error);
  EXPECT_TRUE(scaler.step(second));
  EXPECT_THROW(scaler.step(second), c10::Error);
  EXPECT_THROW(scaler.unscale_gradients({sound.grad()}), c10::Error);
  scaler.update();

  EXPECT_EQ(steep.item<double>(), 0);
  EXPECT_EQ(sound.item<double>(), -3);
  EXPECT_EQ(scaler.current_scale(), 32768);
}

TEST(GradScalerAlone, RefusesParametersInPlaceOfGradients) {
  static_assert(!std::is_copy_constructible_v<GradScaler>);
  const at::Tensor weight = at::ones({1}).requires_grad_();
  EXPECT_THAT([&] { GradScaler(at::kCPU).unscale_gradients({weight}); },
              ThrowsMessage<c10::Error>(HasSubstr("pass its grad()")));
  EXPECT_EQ(weight.item<double>(), 1);
}

TEST(GradScalerAlone, RefusesOptionsThatCannotWork) {
  for (const GradScalerOptions& options : std::vector<GradScalerOptions>{
           {.init_scale = -1}, {.backoff_factor = -2}, {.growth_interval = 0}}) {
    EXPECT_THAT([&] { GradScaler(at::kCPU, options); },
                ThrowsMessage<c10::Error>(HasSubstr("GradScaler needs")));
  }
}

class LoopCheckpoint : public testing::Test {
 protected:
  struct Loop {
    explicit Loop(std::int64_t outputs = 2) : model(3, outputs) {}

    void step() {
      optimizer.zero_grad();
      scaler.scale(model(at::ones({1, 3})).square().sum()).backward();
      scaler.step(optimizer);
      scaler.update();
    }

    torch::nn::Linear model;
    torch::optim::Adam optimizer{model->parameters(), 0.1};
    GradScaler scaler{at::kCPU, {.growth_interval = 2}};
    LoopState state{.model = *model, .optimizer = optimizer, .scaler = &scaler};
  };

  void TearDown() override { std::filesystem::remove(file); }

  const std::filesystem::path file =
      testing::TempDir() + "loop" + std::to_string(getpid()) + ".safetensors";
};

TEST_F(LoopCheckpoint, AResumedLoopContinuesExactly) {
  Loop whole;
  for (int i = 0; i < 3; ++i) whole.step();
  save_checkpoint(file, whole.state);
  Loop resumed;
  EXPECT_TRUE(load_checkpoint(file, resumed.state).empty());
  whole.step();
  resumed.step();
  EXPECT_TRUE(resumed.model->weight.equal(whole.model->weight));
  EXPECT_EQ(resumed.scaler.current_scale(), 4 * 65536);
}

TEST_F(LoopCheckpoint, AFileWithoutAScalerLoadsWithAWarning) {
  Loop loop;
  save_checkpoint(file, {.model = *loop.model, .optimizer = loop.optimizer});
  EXPECT_THAT(load_checkpoint(file, loop.state), testing::ElementsAre(HasSubstr("starts afresh")));
}

TEST_F(LoopCheckpoint, AnotherModelOrOptimizerIsRefusedAndLeftAsItWas) {
  save_checkpoint(file, Loop().state);
  Loop other;
  other.state.extra["step"] = at::zeros({});
  const Loop wider(5);
  torch::optim::SGD sgd(other.model->parameters(), 1);
  const at::Tensor before = other.model->weight.clone();

  EXPECT_THAT([&] { load_checkpoint(file, wider.state); },
              ThrowsMessage<InputError>(HasSubstr("model.bias is F32 [2]")));
  EXPECT_THAT([&] { load_checkpoint(file, {.model = *other.model, .optimizer = sgd}); },
              ThrowsMessage<InputError>(HasSubstr("torch::optim::Adam")));
  EXPECT_THAT([&] { load_checkpoint(file, other.state); },
              ThrowsMessage<InputError>(HasSubstr("extra.step is missing")));
  EXPECT_TRUE(other.model->weight.equal(before));
}

TEST_F(LoopCheckpoint, TheStoredSampleOfVersion1Opens) {
  Loop loop;
  load_checkpoint(std::filesystem::path(AMP_REGRESS_FORMATS) / "v1/loop_checkpoint.safetensors",
                  loop.state);
  EXPECT_EQ(loop.scaler.current_scale(), 2 * 65536);
  EXPECT_EQ(loop.optimizer.state().size(), 2);
}

}  // namespace
}  // namespace amp_regress
