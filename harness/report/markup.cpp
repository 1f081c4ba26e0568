#include "harness/report/markup.h"

#include <fmt/format.h>

#include "harness/io/json_writer.h"

namespace amp_regress {
namespace {

constexpr std::string_view replacement = "\uFFFD";

std::string escaped(std::string_view bytes, std::string_view by_number) {
  // The JSON writer mends broken UTF-8.
  const auto text = Json::parse(compact_text(bytes)).get<std::string>();
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto letter = static_cast<unsigned char>(text[i]);
    const std::string_view rest = std::string_view(text).substr(i);
    if (letter == '&' || letter == '<' || letter == '>') {
      result += letter == '&' ? "&amp;" : letter == '<' ? "&lt;" : "&gt;";
    } else if (by_number.find(text[i]) != std::string_view::npos) {
      result += fmt::format("&#{};", static_cast<int>(letter));
    } else if (letter < ' ' && letter != '\n' && letter != '\t') {
      result += replacement;
    } else if (rest.starts_with("\xef\xbf\xbe") || rest.starts_with("\xef\xbf\xbf")) {
      result += replacement;  // XML has no U+FFFE or U+FFFF.
      i += 2;
    } else {
      result += text[i];
    }
  }
  return result;
}

}  // namespace

std::string escaped_text(std::string_view text) { return escaped(text, "\r"); }

std::string escaped_attribute(std::string_view text) { return escaped(text, "\r\n\t\"'"); }

}  // namespace amp_regress
