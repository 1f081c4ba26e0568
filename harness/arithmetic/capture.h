#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "harness/arithmetic/profile.h"

namespace amp_regress {

/// The most products in one row. The number of rows is limited only by the text's size, and a
/// parsed capture takes less memory than its text.
inline constexpr std::size_t max_capture_terms = 1'000'000;

/// One dot product: the GPU computed `result` from `start` and the products of `a` and `b`.
struct CaptureRow {
  std::size_t line = 0;  ///< In the file, from 1.
  std::span<const float> a;
  std::span<const float> b;
  float start = 0;
  float result = 0;
};

/// Dot products measured on a GPU.
struct Capture {
  const Profile* profile = nullptr;
  Arithmetic arithmetic;  ///< The profile's instruction for the header's formats.
  std::size_t terms = 0;
  std::vector<float> values;       ///< Row after row, as in the file.
  std::vector<std::size_t> lines;  ///< One for each row.

  [[nodiscard]] std::size_t size() const { return lines.size(); }
  [[nodiscard]] CaptureRow row(std::size_t index) const;
};

/// Reads this format, in which every value is an fp32 bit pattern in eight hex digits:
///
///     # comments
///     profile=a100 input=fp16 accumulate=fp32 terms=8
///     a1 ... a8  b1 ... b8  c  d
///
/// Each `a` and `b` must be a value of the input format, and `c` one of the accumulator's. CRLF, a
/// UTF-8 byte-order mark, blank lines, tabs and upper-case hex make no difference. Throws
/// InputError, as "FILE:LINE: cause", for anything else, and for a file without rows.
/// Each header starts a new section.
std::vector<Capture> parse_captures(std::string_view text, std::string_view file_name);

/// One section, as `parse_captures` reads it.
std::string capture_text(const Capture& capture);

}  // namespace amp_regress
