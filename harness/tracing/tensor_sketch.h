#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "harness/compare/sketch.h"

namespace amp_regress {

/// Dense, with memory of its own, and of any type.
bool can_sketch(const at::Tensor& tensor);

/// Contiguous, in fp32 and on the host. It may be `tensor` itself. For a GPU's tensor, this waits.
at::Tensor host_floats(const at::Tensor& tensor);

/// The length of the rows by which an activation is sketched. The batch is never a part of a row.
std::int64_t row_width_of(const at::Tensor& tensor);

/// Of a floating-point type; 23 for fp32 and all others.
int fraction_bits_of(at::ScalarType type);

/// `twin` may be undefined. `how` needs no values.
Sketch sketch_of(const at::Tensor& real, const at::Tensor& twin, SketchInput how);

}  // namespace amp_regress
