// Numbers and texts as bytes, little-endian.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "harness/io/input_error.h"

namespace amp_regress {

static_assert(std::endian::native == std::endian::little);

struct ByteWriter {
  std::string bytes;

  template <typename Number>
  void fixed(Number number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  /// As LEB128.
  void count(std::uint64_t number) {
    for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
    bytes += static_cast<char>(number);
  }

  void text(std::string_view text) {
    count(text.size());
    bytes += text;
  }
};

struct ByteReader {
  std::string_view rest;
  std::string place;  ///< What an error begins with.

  [[noreturn]] void fail(std::string_view cause) const {
    throw InputError(place + ": " + std::string(cause));
  }

  std::string_view take(std::size_t length) {
    if (length > rest.size()) fail("it ends too early");
    const std::string_view taken = rest.substr(0, length);
    rest.remove_prefix(length);
    return taken;
  }

  template <typename Number>
  Number fixed() {
    Number number{};
    take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  template <typename Whole = std::int64_t>
  Whole count(std::uint64_t most) {
    std::uint64_t number = 0;
    for (unsigned shift = 0; shift < 63; shift += 7) {
      const auto byte = fixed<std::uint8_t>();
      number |= std::uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80 && number <= most) return static_cast<Whole>(number);
      if (byte < 0x80) break;
    }
    fail("a number is out of range");
  }

  std::string_view text() { return take(count(rest.size())); }
};

}  // namespace amp_regress
