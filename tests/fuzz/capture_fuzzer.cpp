// Any bytes must either be refused with an InputError, or give a capture whose rows the kernels
// compute exactly as the scalar reference does.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "harness/arithmetic/calibration.h"
#include "harness/arithmetic/reference.h"
#include "harness/io/input_error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace amp_regress;
  std::vector<Capture> sections;
  try {
    sections = parse_captures({reinterpret_cast<const char*>(data), size}, "fuzz");
  } catch (const InputError& error) {
    if (!std::string_view(error.what()).starts_with("fuzz:")) std::abort();
    return 0;
  }
  for (Capture& capture : sections) {
    const std::size_t width = (2 * capture.terms) + 2;
    for (std::size_t index = 0; index < capture.size(); ++index) {
      const CaptureRow row = capture.row(index);
      capture.values[((index + 1) * width) - 1] =
          reference_dot(capture.arithmetic, row.a, row.b, row.start);
    }
    if (!calibrate(capture).differences.empty()) std::abort();
  }
  return 0;
}
