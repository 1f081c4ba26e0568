#include "harness/arithmetic/calibration.h"

#include <bit>

#include "harness/arithmetic/matmul.h"

namespace amp_regress {

Calibration calibrate(const Capture& capture) {
  Calibration calibration{.rows = capture.size(), .differences = {}};
  const auto terms = static_cast<std::int64_t>(capture.terms);
  for (std::size_t index = 0; index < capture.size(); ++index) {
    const CaptureRow row = capture.row(index);
    const MatrixView a{
        .elements = {.data = row.a.data()}, .rows = 1, .columns = terms, .column_stride = 1};
    const MatrixView b{
        .elements = {.data = row.b.data()}, .rows = terms, .columns = 1, .row_stride = 1};
    float sum = row.start;
    matmul(capture.arithmetic, a, b, &sum, Start::output);
    if (!same_value(sum, row.result)) {
      calibration.differences.push_back({.line = row.line,
                                         .captured = std::bit_cast<std::uint32_t>(row.result),
                                         .emulated = std::bit_cast<std::uint32_t>(sum)});
    }
  }
  return calibration;
}

}  // namespace amp_regress
