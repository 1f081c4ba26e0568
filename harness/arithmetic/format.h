#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace amp_regress {

/// A floating-point format. Every value of each is also an fp32 value.
enum class Format : std::uint8_t { fp32, tf32, bf16, fp16 };

std::string_view name_of(Format format);
std::optional<Format> parse_format(std::string_view name);

/// The value of `format` nearest to `value`. Too large a value becomes infinite.
float round_to(Format format, double value);

}  // namespace amp_regress
