#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace amp_regress {

/// A shell pattern on the whole name. `*` crosses `/`.
bool glob_matches(const std::string& glob, const std::string& name);

/// Up to `count` of the candidates that are the fewest edits from matching `glob`, nearest first.
std::vector<std::string> nearest_names(std::string_view glob, std::vector<std::string> candidates,
                                       std::size_t count);

std::vector<std::string> split(std::string_view text, char separator);

/// Non-empty, and of a-z, 0-9 and _ only.
bool is_plain_name(std::string_view name);

/// As one word of a shell command.
std::string shell_quoted(std::string_view text);

/// The enumerator whose place in `names` holds `name`.
template <typename Enum, std::size_t Size>
std::optional<Enum> enum_named(const std::array<std::string_view, Size>& names,
                               std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

}  // namespace amp_regress
