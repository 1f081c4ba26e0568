#pragma once

#include <c10/core/Device.h>
#include <c10/core/DeviceGuard.h>

#include <optional>
#include <set>
#include <string>

#include "harness/emulation/emulation.h"
#include "harness/gpu/cuda_settings.h"
#include "harness/gpu/gpu.h"

namespace amp_regress {

/// Allows or forbids TF32 in fp32 matrix products and convolutions, real or emulated.
class Tf32Scope {
 public:
  explicit Tf32Scope(bool allowed);
  ~Tf32Scope();
  Tf32Scope(const Tf32Scope&) = delete;
  Tf32Scope& operator=(const Tf32Scope&) = delete;

 private:
  bool products_were_allowed_;
  bool convolutions_were_allowed_;
};

/// While one lives, tensors on `device()` compute as `gpu` does, be it real or emulated.
class DeviceScope {
 public:
  DeviceScope(const Gpu& gpu, Format precision, int rounding_variant = 0);

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] std::set<std::string> unemulated_ops() const;

 private:
  c10::Device device_;
  c10::DeviceGuard current_device_;
  Tf32Scope tf32_;
  std::optional<Emulation> emulation_;
  std::optional<RepeatableCuda> repeatable_;
};

}  // namespace amp_regress
