#include "harness/diagnosis/shadow/measured.h"

#include <fmt/format.h>

#include <ranges>

#include "harness/diagnosis/findings/finding.h"

namespace amp_regress {

std::string summarize(const Measured& measured) {
  const std::optional<double> error =
      measured.gradient_error ? measured.gradient_error : measured.output_error;
  if (!error) return "";
  const char* const what = measured.gradient_error ? "gradients" : "outputs";
  if (measured.is_ordinary) {
    return fmt::format("The {} are within {} of fp32's, which is ordinary for {}.\n", what,
                       percent(*error), measured.format);
  }
  return fmt::format("The {} are {} away from fp32's, which is a lot for {}.\n", what,
                     percent(*error), measured.format);
}

std::string describe(const Measured& measured) {
  constexpr std::size_t modules_shown = 20;
  std::string text = summarize(measured);
  for (const ModuleError& row : measured.modules | std::views::take(modules_shown)) {
    text += fmt::format("  {:>8}  {}\n", percent(row.gradient_error),
                        row.module.empty() ? "(outside any submodule)" : row.module);
  }
  if (measured.modules.size() > modules_shown) {
    text += fmt::format("  ... and {} modules with less; explain.json has them all.\n",
                        measured.modules.size() - modules_shown);
  }
  return text;
}

}  // namespace amp_regress
