#pragma once

#include "harness/arithmetic/kernels/kernels.h"

namespace amp_regress::internal {

/// For CPUs without a fused multiply-add in their vectors. Every sum goes to `reference_dot`.
const Kernels& scalar_kernels();

}  // namespace amp_regress::internal
