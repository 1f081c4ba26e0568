#include "harness/diagnosis/findings.h"

#include <array>

namespace amp_regress {

std::string_view name_of(Phase phase) {
  return std::array{"forward", "backward", "update"}.at(static_cast<std::size_t>(phase));
}

}  // namespace amp_regress
