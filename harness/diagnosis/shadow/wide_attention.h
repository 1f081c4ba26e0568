#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <vector>

namespace amp_regress {

/// Any of the kernels behind scaled_dot_product_attention, by its formula and without dropout, on
/// arguments in fp32. It gives the output, or the gradients of query, key, value and bias.
std::vector<at::Tensor> wide_attention(const c10::FunctionSchema& schema,
                                       const torch::jit::Stack& arguments);

}  // namespace amp_regress
