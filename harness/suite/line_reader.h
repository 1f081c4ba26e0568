#pragma once

#include <unistd.h>

#include <array>
#include <cerrno>
#include <deque>
#include <optional>
#include <string>

#include "harness/io/descriptor.h"

namespace amp_regress {

/// Splits what arrives on a descriptor into lines.
class LineReader {
 public:
  /// Reads once, waiting if nothing has arrived. Returns false when the other end has closed.
  bool read_from(const Descriptor& source) {
    std::array<char, 65536> buffer{};
    const ssize_t count = read(source.get(), buffer.data(), buffer.size());
    for (ssize_t i = 0; i < count; ++i) {
      if (buffer[i] == '\n') {
        lines_.push_back(std::exchange(partial_, ""));
      } else {
        partial_ += buffer[i];
      }
    }
    return count > 0 || (count < 0 && errno == EINTR);
  }

  std::optional<std::string> next_line() {
    if (lines_.empty()) return std::nullopt;
    std::string line = std::move(lines_.front());
    lines_.pop_front();
    return line;
  }

 private:
  std::deque<std::string> lines_;
  std::string partial_;
};

}  // namespace amp_regress
