#pragma once

#include <string>
#include <vector>

namespace amp_regress {

struct Cell;

struct Selection {
  std::vector<std::string> globs;    ///< With none, every cell.
  std::vector<std::string> emulate;  ///< Profile names, or "all".
  std::string device = "auto";       ///< "auto", "cuda" or "cuda:N".
};

/// Throws an InputError, with the nearest valid names, for an unknown GPU or a glob that matches
/// nothing.
std::vector<Cell> select_cells(const Selection& selection);

/// The cell of this full name, on the GPU that the name gives; `device` says which real one.
Cell find_cell(const std::string& id, const std::string& device);

/// The options that select just this cell.
std::string options_selecting(const Cell& cell);

}  // namespace amp_regress
