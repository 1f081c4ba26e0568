// Where CUDA's kernels take other dtypes than the CPU's, or return other strides.
#pragma once

#include <torch/library.h>

#include "harness/dispatch/op_call.h"

namespace amp_regress {

/// Refuses the call where CUDA would, and otherwise runs it as the current emulation's GPU does.
/// A call on the host's tensors gets the CPU's kernel.
void run_by_cuda_rules(const OpCall& call);

/// Catches the ops that refuse a CPU tensor above autograd, for as long as the library lives.
torch::Library register_cuda_only_dtypes();

}  // namespace amp_regress
