#include "harness/cli/commands.h"
#include "harness/io/input_error.h"

namespace amp_regress {

int list_devices() {
  throw InputError("this command is not built yet");
}

int save_capture(const Options& /*options*/) {
  throw InputError("this command is not built yet");
}

}  // namespace amp_regress
