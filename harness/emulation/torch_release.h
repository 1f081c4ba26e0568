// CUDA's kernels change between releases of PyTorch, and the emulator follows the linked one.
#pragma once

#include <torch/headeronly/version.h>

#include <utility>

namespace amp_regress {

/// Whether the LibTorch that this was built for is of release 2.`minor` or later.
constexpr bool is_torch_since(int minor) {
  return std::pair(TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR) >= std::pair(2, minor);
}

}  // namespace amp_regress
