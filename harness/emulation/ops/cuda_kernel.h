#pragma once

#include <map>
#include <string_view>

#include "harness/dispatch/op_call.h"

namespace amp_regress {

/// Follows one of CUDA's kernels. It returns false to leave the call to the general rules, with
/// any arguments that it has changed.
using CudaKernel = bool (*)(const OpCall&);

/// By the op's base name.
using CudaKernels = std::map<std::string_view, CudaKernel>;

/// The tensor argument of this name. It is undefined where it is None, or not in this overload.
inline at::Tensor tensor_named(const OpCall& call, std::string_view name) {
  const c10::IValue* const argument = call.find(name);
  return argument != nullptr && argument->isTensor() ? argument->toTensor() : at::Tensor();
}

/// As fp32, the nearest values that `type` holds.
inline at::Tensor rounded_to(at::ScalarType type, const at::Tensor& values) {
  return values.to(type).to(at::kFloat);
}

}  // namespace amp_regress
