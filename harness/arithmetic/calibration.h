#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "harness/arithmetic/capture.h"

namespace amp_regress {

/// A row whose emulated result is not the captured one. All NaNs count alike, and both zeros.
struct Difference {
  std::size_t line = 0;
  std::uint32_t captured = 0;  ///< As an fp32 bit pattern.
  std::uint32_t emulated = 0;  ///< Likewise.

  bool operator==(const Difference&) const = default;
};

struct Calibration {
  std::size_t rows = 0;
  std::vector<Difference> differences;  ///< All of them, in the file's order.
};

/// Computes every row with `matmul`, as training does.
Calibration calibrate(const Capture& capture);

}  // namespace amp_regress
