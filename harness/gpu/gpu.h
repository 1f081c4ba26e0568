#pragma once

#include <string>
#include <string_view>

#include "harness/arithmetic/profile.h"

namespace amp_regress {

/// A real or an emulated GPU, as a training script could query it.
struct Gpu {
  std::string id;    ///< The device part of a cell's name: "emu_a100" or "cuda_h100".
  std::string name;  ///< As the driver reports it.
  Capability capability;
  bool has_tensor_cores = false;
  const Profile* profile = nullptr;  ///< Null for a real GPU.
  int index = 0;                     ///< A real GPU's CUDA device number.

  [[nodiscard]] bool emulated() const { return profile != nullptr; }
  /// On its Tensor Cores. An older card runs bf16 slowly, and libraries refuse it there.
  [[nodiscard]] bool has_bf16() const { return capability.major >= 8 || id == "cpu"; }
  [[nodiscard]] bool has_tf32() const { return capability.major >= 8; }
  [[nodiscard]] bool has_fp8() const { return capability >= Capability{8, 9}; }
};

inline constexpr std::string_view emulated_prefix = "emu_";

Gpu emulated_gpu(const Profile& profile);

/// Classifies a card from what its driver reports.
Gpu real_gpu(int index, std::string_view name, Capability capability);

}  // namespace amp_regress
