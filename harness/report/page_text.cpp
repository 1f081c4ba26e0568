#include "harness/report/page_text.h"

#include <fmt/format.h>

#include <cmath>
#include <vector>

namespace amp_regress {

std::string series_text(std::span<const double> values) {
  std::vector<std::pair<std::string, int>> runs;
  for (const double value : values) {
    std::string word = std::isnan(value) ? "nan" : fmt::format("{:.7g}", value);
    if (runs.empty() || runs.back().first != word) runs.emplace_back(std::move(word), 0);
    ++runs.back().second;
  }
  std::string text;
  for (const auto& [word, count] : runs) {
    text += fmt::format("{}{}", text.empty() ? "" : " ", word);
    if (count > 1) text += fmt::format("*{}", count);
  }
  return text;
}

// Without a "<", no text can close the script element or open a comment in it.
std::string script_data(const Json& data) {
  std::string text;
  for (const char letter : compact_text(data)) {
    if (letter == '<') {
      text += "\\u003c";
    } else {
      text += letter;
    }
  }
  return text;
}

std::string filled(std::string_view form,
                   std::initializer_list<std::pair<std::string_view, std::string_view>> slots) {
  std::string page;
  for (const auto& [name, content] : slots) {
    const std::string slot = fmt::format("{{{{{}}}}}", name);
    const std::size_t place = form.find(slot);
    page.append(form.substr(0, place)).append(content);
    form.remove_prefix(place + slot.size());
  }
  return page.append(form);
}

}  // namespace amp_regress
