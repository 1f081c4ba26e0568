#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "harness/arithmetic/format.h"

namespace amp_regress {

/// A cell's precision is the narrowest format that its matrix products take.
using Precision = Format;

enum class Scaler : std::uint8_t {
  off,
  fixed,    ///< "static"
  dynamic,  ///< PyTorch's GradScaler
  twice,    ///< "double": scaled by both the framework and the script
};

std::string_view name_of(Scaler scaler);

/// Whether the scaler has state that a checkpoint must carry.
inline bool is_dynamic(Scaler scaler) {
  return scaler == Scaler::dynamic || scaler == Scaler::twice;
}

struct CellName {
  std::string scenario;
  std::string device;
  Precision precision = Precision::fp32;
  std::string guard;
  Scaler scaler = Scaler::off;

  /// scenario/device/precision/guard/scaler
  [[nodiscard]] std::string id() const;

  /// scenario/device.precision.guard.scaler.json
  [[nodiscard]] std::filesystem::path file() const;
};

std::optional<CellName> parse_cell_name(std::string_view id);

}  // namespace amp_regress
