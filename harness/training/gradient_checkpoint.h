#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "harness/training/random.h"

namespace amp_regress {

using Block = std::function<at::Tensor(const at::Tensor&)>;

/// torch.utils.checkpoint: `block(input)`, keeping none of its activations. Backward runs the block
/// again, under the same autocast and with the same draws from `random`, which must still live
/// then. As in PyTorch, batch norm's running statistics see both passes.
at::Tensor gradient_checkpoint(const Block& block, const at::Tensor& input, Random& random);

}  // namespace amp_regress
