#pragma once

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "harness/compare/traced_step.h"

namespace amp_regress {

/// Tells which of A's modules and parameters each of B's is. A wrapper, another variable or a layer
/// more changes the names, so it also goes by the weights with which the runs begin.
class NameMap {
 public:
  NameMap(const TracedStep& first_of_a, const TracedStep& first_of_b);

  [[nodiscard]] std::string_view as_in_a(std::string_view name_in_b) const;
  /// As in named_modules(). The model's own name stays only where a run has several.
  [[nodiscard]] std::string shown(std::string_view name) const;

 private:
  void add(std::string_view in_a, std::string_view in_b);

  std::map<std::string_view, std::string_view> prefixes_;
  mutable std::unordered_map<const char*, std::string_view> known_;
  bool has_several_models_ = false;
};

/// "a.b" for "a.b.weight".
std::string_view parent_of(std::string_view name);

/// Whether they could be one tensor, rounded to two formats.
bool are_a_rounding_apart(const Sketch& a, const Sketch& b);

}  // namespace amp_regress
