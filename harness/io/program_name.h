#pragma once

#include <string>

namespace amp_regress {

/// What the commands that are printed for the user start with. A project with scenarios of its own
/// has a program of its own.
inline std::string& program_name() {
  static std::string name = "amp_regress";
  return name;
}

}  // namespace amp_regress
