#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace amp_regress {

inline constexpr int json_nesting_limit = 64;

/// A value inside a JSON file. Whatever is not as asked throws an InputError that names the file
/// and the place, such as `steps[3].loss`.
class JsonReader {
 public:
  /// Takes a BOM and any line ends.
  static JsonReader parse(std::string_view text, std::string file);

  [[nodiscard]] JsonReader operator[](const std::string& key) const;
  /// Empty for a member that is absent or null.
  [[nodiscard]] std::optional<JsonReader> find(const std::string& key) const;
  [[nodiscard]] std::vector<JsonReader> items() const;
  [[nodiscard]] std::map<std::string, JsonReader> members() const;

  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::vector<std::string> texts() const;
  [[nodiscard]] std::map<std::string, std::string> text_members() const;
  /// Also reads "nan", "inf" and "-inf".
  [[nodiscard]] double number() const;
  /// A whole number from 0 to `most`.
  [[nodiscard]] std::int64_t count(std::int64_t most = std::numeric_limits<int>::max()) const;
  [[nodiscard]] std::uint64_t digest() const;

  /// Of the content, however it is laid out, less a member called "checksum".
  [[nodiscard]] std::uint64_t checksum() const;

  /// Throws unless this is an amp_regress file of the given kind, in a version up to `version`.
  void check_format(std::string_view kind, int version) const;

  [[noreturn]] void fail(std::string_view cause) const;

 private:
  struct Document;
  JsonReader(std::shared_ptr<const Document> document, const nlohmann::json& value,
             std::string place);
  [[nodiscard]] JsonReader member(const std::string& key, const nlohmann::json& value) const;
  void require(bool holds, std::string_view expected) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_;
  std::string place_;
};

}  // namespace amp_regress
