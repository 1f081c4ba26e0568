#include "harness/diagnosis/fixes/fix_lines.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <vector>

#include "harness/io/json_writer.h"

namespace amp_regress {

std::string lines_for_fp32(const ModuleChoice& modules, const TrainingLoop& loop) {
  std::map<std::string, std::string> arguments;  // By the variable that holds the model.
  for (const std::string& pattern : patterns_for(modules, loop)) {
    const bool has_model = loop.watch_options.names_models;
    const std::size_t dot = pattern.find('.');
    std::string& listed = arguments[has_model ? pattern.substr(0, dot) : "model"];
    // A JSON string is a Python one too.
    if (!has_model || dot != std::string::npos) {
      listed += ", " + compact_text(has_model ? pattern.substr(dot + 1) : pattern);
    }
  }
  std::vector<std::string> lines;
  lines.reserve(arguments.size());
  for (const auto& [model, listed] : arguments) {
    lines.push_back(fmt::format("amp_regress.keep_in_fp32({}{})", model, listed));
  }
  return fmt::to_string(fmt::join(lines, "\n"));
}

std::string lines_for_format(std::string_view dtype, const TrainingLoop& loop,
                             bool converts_weights) {
  const std::string weights = converts_weights ? fmt::format("model.to(torch.{})\n", dtype) : "";
  if (loop.casts_by_hand) {
    return weights +
           fmt::format("x = x.to(torch.{})  # for each of the step's own 16-bit casts", dtype);
  }
  return weights +
         fmt::format(R"(torch.autocast("cuda", dtype=torch.{})  # around the forward pass)", dtype);
}

}  // namespace amp_regress
