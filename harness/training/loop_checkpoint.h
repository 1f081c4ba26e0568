// Checkpoints for a LibTorch training loop of the user's own.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <string>
#include <vector>

#include "harness/training/grad_scaler.h"
#include "harness/training/state.h"

namespace amp_regress {

/// What a loop needs in order to go on as if it had not stopped.
struct LoopState {
  torch::nn::Module& model;
  torch::optim::Optimizer& optimizer;
  GradScaler* scaler = nullptr;
  State extra;  ///< Tensors of your own, such as a step counter. Loading copies into them.
};

/// Writes one safetensors file, with checksums. After a crash or a full disk the file is whole, old
/// or new. Throws InputError.
void save_checkpoint(const std::filesystem::path& file, const LoopState& loop);

/// Restores all of `loop`, and returns any warnings: a scaler whose state the file lacks starts
/// afresh. Throws InputError for a file that is damaged, or is of another model.
std::vector<std::string> load_checkpoint(const std::filesystem::path& file, const LoopState& loop);

}  // namespace amp_regress
