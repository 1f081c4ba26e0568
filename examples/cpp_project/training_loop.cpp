// An ordinary LibTorch loop in fp16, with a loss scaler and checkpoints, on an emulated T4.
//
//   training_loop STEPS CHECKPOINT    trains up to that step, from the checkpoint if it exists
#include <ATen/ATen.h>
#include <amp_regress/checkpoint.h>
#include <amp_regress/emulation.h>
#include <amp_regress/grad_scaler.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <filesystem>
#include <iostream>
#include <string>

namespace {

void train(int steps, const std::filesystem::path& checkpoint) {
  const amp_regress::Emulation gpu("t4");  // On a real GPU, drop this and use at::kCUDA.
  const at::Device device = at::kCPU;

  at::manual_seed(0);
  torch::nn::Linear model(16, 4);
  model->to(device);
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  amp_regress::GradScaler scaler(device);
  const at::Tensor step = at::zeros({}, at::kLong);

  const amp_regress::LoopState state{
      .model = *model, .optimizer = optimizer, .scaler = &scaler, .extra = {{"step", step}}};
  if (std::filesystem::exists(checkpoint)) amp_regress::load_checkpoint(checkpoint, state);

  for (; step.item<int>() < steps; step.add_(1)) {
    at::manual_seed(step.item<int>());
    const at::Tensor inputs = at::randn({32, 16}).to(device);
    at::Tensor loss;
    {
      const amp_regress::Autocast autocast(device.type(), at::kHalf);
      loss = at::mse_loss(model(inputs), 20 * inputs.slice(1, 0, 4));
    }
    optimizer.zero_grad();
    scaler.scale(loss).backward();
    const bool stepped = scaler.step(optimizer);
    scaler.update();
    std::cout << "step " << step.item<int>() << ": loss " << loss.item<float>() << ", scale "
              << scaler.current_scale() << (stepped ? "\n" : ", skipped\n");
  }
  amp_regress::save_checkpoint(checkpoint, state);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::invalid_argument("usage: training_loop STEPS CHECKPOINT");
    train(std::stoi(argv[1]), argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
