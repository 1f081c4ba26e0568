// Reads the Python stack, for the lines that the core shows.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "harness/diagnosis/observed/source_line.h"

namespace amp_regress {

/// Becomes the core's source reader. `owner_of` takes a file's name, and returns "user", "library",
/// or "hidden" for PyTorch's and our own.
void read_python_frames(const pybind11::function& owner_of);

/// From now on, `visit` gets the frame of each line that the reader finds: the first time, the
/// second, the fourth and so on. None ends that.
void visit_frames(const pybind11::object& visit);

/// With a file name that lives as long as the process.
SourceLine lasting_line(const std::string& file, int line);

}  // namespace amp_regress
