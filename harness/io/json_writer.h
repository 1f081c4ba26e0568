#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace amp_regress {

using Json = nlohmann::ordered_json;

/// The start of an amp_regress file, as JsonReader::check_format expects it.
Json json_document(std::string_view kind, int version);

/// JSON has no NaN or infinity, so those become "nan", "inf" and "-inf".
Json json_number(double value);

template <typename T>
Json json_or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

/// On one line. Bytes that are not UTF-8 are replaced.
std::string compact_text(const Json& value);

/// An object with each of its members, and each of their items, on a line: a step that moved is
/// one changed line in a pull request.
std::string diffable_text(const Json& document);

/// `diffable_text`, closed by a "checksum" member that JsonReader::checksum recomputes.
std::string checksummed_text(Json document);

}  // namespace amp_regress
