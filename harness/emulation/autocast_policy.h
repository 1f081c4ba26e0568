#pragma once

#include <c10/core/ScalarType.h>
#include <torch/library.h>

#include <optional>

#include "harness/emulation/placement.h"

namespace amp_regress {

/// What autocast lowers the emulated GPU's tensors at `place` to, or nothing while it is off.
/// CUDA's switch decides. Tensors without a device obey the CPU's too, as all do in C++.
std::optional<c10::ScalarType> gpu_autocast_dtype(Place place);

/// While the result lives, an emulating thread casts the GPU's tensors by CUDA's policy, and the
/// host's by the CPU's. The thread has to include the key AutocastCUDA, which CPU tensors lack.
torch::Library register_cuda_autocast_policy();

}  // namespace amp_regress
