#include "harness/io/json_writer.h"

#include <cmath>

#include "harness/io/digest.h"
#include "harness/io/json_reader.h"

namespace amp_regress {

Json json_document(std::string_view kind, int version) {
  return {{"format", "amp_regress " + std::string(kind)}, {"format_version", version}};
}

Json json_number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

std::string compact_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string diffable_text(const Json& document) {
  std::string text = "{";
  for (const auto& member : document.items()) {
    text += (text.size() == 1 ? "\n " : ",\n ") + compact_text(member.key()) + ": ";
    const Json& value = member.value();
    if (!value.is_structured() || value.empty()) {
      text += compact_text(value);
      continue;
    }
    const char* separator = value.is_object() ? "{\n  " : "[\n  ";
    for (const auto& item : value.items()) {
      text += std::exchange(separator, ",\n  ");
      if (value.is_object()) text += compact_text(item.key()) + ": ";
      text += compact_text(item.value());
    }
    text += value.is_object() ? "\n }" : "\n ]";
  }
  return text + "\n}\n";
}

std::string checksummed_text(Json document) {
  document["checksum"] = to_hex(JsonReader::parse(compact_text(document), "").checksum());
  return diffable_text(document);
}

}  // namespace amp_regress
