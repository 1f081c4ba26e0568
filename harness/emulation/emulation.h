#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "harness/arithmetic/profile.h"
#include "harness/dispatch/op_hook.h"

namespace amp_regress {

/// While one lives, CPU tensors on this thread compute as on the profile's GPU, and autocast treats
/// them by CUDA's policy, unless they are placed on the host. As on a GPU, LibTorch's TF32 switches
/// decide what fp32 products do. Emulations nest.
class Emulation {
 public:
  /// A `rounding_variant` other than 0 gives an equally valid run that differs in rounding and
  /// order of summation, as another library version might.
  explicit Emulation(const Profile& profile, int rounding_variant = 0);
  /// By the name that --emulate takes. Throws InputError for an unknown one.
  explicit Emulation(std::string_view gpu);
  ~Emulation();
  Emulation(const Emulation&) = delete;
  Emulation& operator=(const Emulation&) = delete;

  /// The innermost of this thread, or null.
  static Emulation* current();

  [[nodiscard]] const Profile& profile() const { return profile_; }
  [[nodiscard]] int rounding_variant() const { return rounding_variant_; }

  /// How this GPU computes `operation` on tensors of fp32, fp16 or bf16.
  [[nodiscard]] Arithmetic arithmetic(Operation operation, at::ScalarType type) const;

  /// The matrix ops so far that did not run with this GPU's arithmetic.
  [[nodiscard]] const std::set<std::string>& unemulated_ops() const { return unemulated_ops_; }
  void note_unemulated(std::string op) { unemulated_ops_.insert(std::move(op)); }

 private:
  const Profile& profile_;
  int rounding_variant_;
  std::set<std::string> unemulated_ops_;
  std::shared_ptr<const void> process_settings_;
  CpuKernels kernels_;
  c10::impl::IncludeDispatchKeyGuard cuda_autocast_{c10::DispatchKey::AutocastCUDA};
  Emulation* outer_;
};

}  // namespace amp_regress
