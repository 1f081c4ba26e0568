#pragma once

#include <pybind11/pybind11.h>

namespace amp_regress {

/// A constant of this type adds `amp_regress._core.NAME`. By the time `define` runs, `Gpu` can be
/// passed to and from Python.
struct Submodule {
  Submodule(const char* name, void (*define)(pybind11::module_&));
};

}  // namespace amp_regress
