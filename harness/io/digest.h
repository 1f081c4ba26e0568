#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace amp_regress {

/// XXH3, 64 bits. Digests are stored in goldens and checkpoints, so this never changes.
std::uint64_t digest_of(std::string_view bytes);
std::uint64_t digest_of(std::span<const std::uint64_t> words);

/// Sixteen lower-case hex digits.
std::string to_hex(std::uint64_t digest);
std::optional<std::uint64_t> from_hex(std::string_view text);

}  // namespace amp_regress
