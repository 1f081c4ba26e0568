// The line of the user's code that an op comes from.
#pragma once

#include <compare>
#include <string>
#include <string_view>

namespace amp_regress {

struct SourceLine {
  std::string_view file;  ///< Empty where it is unknown. The text lives as long as the process.
  int line = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy misreads the comparison with 0.
  auto operator<=>(const SourceLine&) const = default;
};

struct CallSite {
  SourceLine source;  ///< The innermost frame outside PyTorch and amp_regress.
  SourceLine caller;  ///< Where that is a library's: the innermost frame of the user's own.
};

/// Knows the stack of the language that calls LibTorch. C++ has none.
struct SourceReader {
  CallSite (*current)() = [] { return CallSite{}; };
  /// Whether the backward pass has called that line, as it does a custom function's `backward`.
  bool (*is_inside_backward)() = [] { return false; };
  std::string (*text_of)(const SourceLine&) = [](const SourceLine&) { return std::string(); };
};

/// For the whole process.
SourceReader& source_reader();

/// "timm/optim.py" for a file of an installed library, and otherwise empty.
std::string_view path_in_packages(const SourceLine& source);

/// "model.py:41", relative to the working directory if it lies in there.
std::string describe(const SourceLine& source);

/// Two indented lines for each of its frames: the place, and the code there.
std::string quoted(const CallSite& site);

}  // namespace amp_regress
