#pragma once

#include <ATen/core/Tensor.h>

namespace amp_regress {

/// torch.nn.utils.clip_grad_norm_: shrinks the gradients in place until their joint L2 norm is at
/// most `max_norm`.
void clip_grad_norm(at::TensorList gradients, double max_norm);

}  // namespace amp_regress
