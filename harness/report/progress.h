#pragma once

#include <cstddef>
#include <string_view>

namespace amp_regress {

/// One line on standard error that rewrites itself. It shows only on a terminal.
class ProgressLine {
 public:
  ProgressLine();
  ~ProgressLine() { clear(); }
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void show(std::size_t done, std::size_t total, std::string_view activity) const;
  void clear() const;

 private:
  bool visible_;
};

}  // namespace amp_regress
