// The cells of a scenario, and how they relate.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "harness/suite/scenario.h"

namespace amp_regress {

/// Skipped ones included.
std::vector<Cell> cells_of(const Scenario& scenario, const Gpu& gpu);

/// Why the cell is not run; empty if it is.
std::string skip_reason(const Cell& cell);

/// The scenario's fp32/none/off cell on the same GPU.
Cell control_of(const Cell& cell);

/// The cell whose run and golden this one shares: the same settings on the first emulated GPU with
/// the same arithmetic. A real GPU's cell stands for itself.
Cell representative_of(const Cell& cell);

/// The files under `golden_folder` that no cell would read.
std::vector<std::filesystem::path> orphaned_goldens(const std::filesystem::path& golden_folder);

}  // namespace amp_regress
