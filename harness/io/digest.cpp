#include "harness/io/digest.h"

#include <fmt/format.h>
#include <xxhash.h>

#include <bit>
#include <charconv>

namespace amp_regress {

static_assert(std::endian::native == std::endian::little, "stored digests are little-endian");

std::uint64_t digest_of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::uint64_t digest_of(std::span<const std::uint64_t> words) {
  return XXH3_64bits(words.data(), words.size_bytes());
}

std::string to_hex(std::uint64_t digest) { return fmt::format("{:016x}", digest); }

std::optional<std::uint64_t> from_hex(std::string_view text) {
  std::uint64_t digest = 0;
  const char* const start = text.data();
  const char* const end = start + text.size();
  if (text.size() != 16 || std::from_chars(start, end, digest, 16).ptr != end) {
    return std::nullopt;
  }
  return digest;
}

}  // namespace amp_regress
