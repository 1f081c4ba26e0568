#pragma once

#include <string>
#include <vector>

#include "harness/device/gpu.h"

namespace amp_regress {

/// What the NVIDIA driver says of this machine, whatever LibTorch was built for.
struct DriverReport {
  std::vector<Gpu> gpus;
  std::string version;  ///< Empty without a driver.
  std::string fault;    ///< Why an NVIDIA GPU that is present cannot be used; else empty.
};

DriverReport query_driver();

}  // namespace amp_regress
