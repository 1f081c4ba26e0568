#include "harness/trace/cell_name.h"

#include <fmt/format.h>

#include "harness/io/names.h"

namespace amp_regress {
namespace {

constexpr std::array<std::string_view, 4> scaler_names{"off", "static", "dynamic", "double"};

}  // namespace

std::string_view name_of(Scaler scaler) {
  return scaler_names.at(static_cast<std::size_t>(scaler));
}

std::string CellName::id() const {
  return fmt::format("{}/{}/{}/{}/{}", scenario, device, name_of(precision), guard,
                     name_of(scaler));
}

std::filesystem::path CellName::file() const {
  return fmt::format("{}/{}.{}.{}.{}.json", scenario, device, name_of(precision), guard,
                     name_of(scaler));
}

std::optional<CellName> parse_cell_name(std::string_view id) {
  const std::vector<std::string> parts = split(id, '/');
  if (parts.size() != 5 || !std::ranges::all_of(parts, is_plain_name)) return std::nullopt;
  const auto precision = parse_format(parts[2]);
  const auto scaler = enum_named<Scaler>(scaler_names, parts[4]);
  if (!precision || !scaler) return std::nullopt;
  return CellName{.scenario = parts[0],
                  .device = parts[1],
                  .precision = *precision,
                  .guard = parts[3],
                  .scaler = *scaler};
}

}  // namespace amp_regress
