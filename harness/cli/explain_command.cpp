#include "harness/cli/commands.h"
#include "harness/io/input_error.h"

namespace amp_regress {

int explain_one_cell(const Options& /*options*/) {
  throw InputError("this command is not built yet");
}

}  // namespace amp_regress
