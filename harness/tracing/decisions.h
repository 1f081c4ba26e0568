// A twin takes the real run's decisions, so two runs' twins differ where those do. These measure
// by how much. They count near ties as well, which even two runs in fp32 may break differently.
#pragma once

#include <functional>

#include "harness/diagnosis/observed/observed_op.h"

namespace amp_regress {

/// A tensor's twin, or an undefined tensor.
using TwinOf = std::function<at::Tensor(const at::Tensor&)>;

/// For the backward op of ReLU and its like: the relative error of its result. Otherwise 0.
double error_from_masks(const ObservedOp& op, const at::Tensor& result, const TwinOf& twin_of);

/// Whether it compares, rounds to whole numbers, or picks indices.
bool makes_choices(const ObservedOp& op, const at::Tensor& last_result);

/// For such an op: the root of the share of its choices that fp32 might make otherwise.
double error_from_choices(const ObservedOp& op, const OpCall& call, const at::Tensor& last_result,
                          const TwinOf& twin_of);

}  // namespace amp_regress
