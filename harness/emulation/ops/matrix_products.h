#pragma once

#include <ATen/core/Tensor.h>

#include "harness/arithmetic/matmul.h"
#include "harness/dispatch/op_call.h"

namespace amp_regress {

/// [batch, m, k] times [batch, k, n], as fp32 values straight from the accumulator.
at::Tensor batched_product(const Arithmetic& arithmetic, const at::Tensor& a, const at::Tensor& b,
                           const at::Tensor& start = {});

/// mm, bmm, mv, dot, and their forms that add to a tensor, in every overload.
void emulate_product(const OpCall& call);

}  // namespace amp_regress
