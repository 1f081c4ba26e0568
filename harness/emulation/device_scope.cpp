#include "harness/emulation/device_scope.h"

#include <ATen/Context.h>

namespace amp_regress {

Tf32Scope::Tf32Scope(bool allowed)
    : products_were_allowed_(at::globalContext().allowTF32CuBLAS()),
      convolutions_were_allowed_(at::globalContext().allowTF32CuDNN()) {
  at::globalContext().setAllowTF32CuBLAS(allowed);
  at::globalContext().setAllowTF32CuDNN(allowed);
}

Tf32Scope::~Tf32Scope() {
  at::globalContext().setAllowTF32CuBLAS(products_were_allowed_);
  at::globalContext().setAllowTF32CuDNN(convolutions_were_allowed_);
}

DeviceScope::DeviceScope(const Gpu& gpu, Format precision, int rounding_variant)
    : device_(gpu.emulated() ? c10::Device(c10::kCPU)
                             : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu.index))),
      current_device_(device_),
      tf32_(precision == Format::tf32) {
  if (gpu.emulated()) {
    emulation_.emplace(*gpu.profile, rounding_variant);
  } else {
    repeatable_.emplace();
  }
}

std::set<std::string> DeviceScope::unemulated_ops() const {
  return emulation_ ? emulation_->unemulated_ops() : std::set<std::string>{};
}

}  // namespace amp_regress
