#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace amp_regress {

/// A floating-point format. Every value of each is also an fp32 value.
enum class Format : std::uint8_t { fp32, tf32, bf16, fp16 };

std::string_view name_of(Format format);
std::optional<Format> parse_format(std::string_view name);

/// The range and precision of a format.
struct Limits {
  int fraction_bits = 0;  ///< Stored bits of the significand.
  int min_exponent = 0;   ///< Of the smallest normal value.
  int max_exponent = 0;   ///< Of the largest finite value.
};

Limits limits_of(Format format);

/// The value of `format` nearest to `value`, with ties to even. Too large a value becomes infinite.
float round_to(Format format, double value);

/// The next value of `format` toward zero. Too large a value becomes infinite, as on Tensor Cores.
float truncate_to(Format format, double value);

/// The value of a 16-bit pattern of fp16 or bf16.
float decode(Format format, std::uint16_t bits);

/// Whether two results count as equal: the same bits, with all NaNs alike, and both zeros.
bool same_value(float a, float b);

}  // namespace amp_regress
