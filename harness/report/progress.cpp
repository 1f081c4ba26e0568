#include "harness/report/progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

namespace amp_regress {
namespace {

constexpr std::string_view erase_line = "\r\x1b[K";

}  // namespace

ProgressLine::ProgressLine() : visible_(isatty(STDERR_FILENO) != 0) {}

void ProgressLine::show(std::size_t done, std::size_t total, std::string_view activity) const {
  if (!visible_) return;
  winsize window{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  // A line that wraps could not be erased.
  const std::string line = fmt::format("[{}/{}] {}", done, total, activity);
  std::cerr << fmt::format("{}{}", erase_line, line.substr(0, known ? window.ws_col - 1 : 79));
}

void ProgressLine::clear() const {
  if (visible_) std::cerr << erase_line;
}

}  // namespace amp_regress
