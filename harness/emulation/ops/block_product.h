#pragma once

#include "harness/emulation/ops/cuda_kernel.h"

namespace amp_regress {

/// `tl.dot`, which the body of a Triton kernel asks for as baddbmm.
const CudaKernels& block_product_kernels();

}  // namespace amp_regress
