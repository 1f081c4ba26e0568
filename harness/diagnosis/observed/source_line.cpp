#include "harness/diagnosis/observed/source_line.h"

#include <fmt/format.h>

#include <filesystem>

namespace amp_regress {
namespace {

std::string quoted_line(std::string_view lead, const SourceLine& source) {
  if (source.file.empty()) return "";
  const std::string text = source_reader().text_of(source);
  return fmt::format("  {} {}\n{}", lead, describe(source),
                     text.empty() ? "" : fmt::format("      {}\n", text));
}

}  // namespace

SourceReader& source_reader() {
  static SourceReader reader;
  return reader;
}

std::string_view path_in_packages(const SourceLine& source) {
  for (const std::string_view folder : {"/site-packages/", "/dist-packages/"}) {
    const std::size_t start = source.file.rfind(folder);
    if (start != std::string_view::npos) return source.file.substr(start + folder.size());
  }
  return {};
}

std::string describe(const SourceLine& source) {
  std::error_code ignored;
  const std::string folder = std::filesystem::current_path(ignored).string() + '/';
  std::string_view file = source.file;
  if (const std::string_view inside = path_in_packages(source); !inside.empty()) {
    file = inside;
  } else if (folder.size() > 1 && file.starts_with(folder)) {
    file.remove_prefix(folder.size());
  }
  return fmt::format("{}:{}", file, source.line);
}

std::string quoted(const CallSite& site) {
  return quoted_line("at", site.source) + quoted_line("called from", site.caller);
}

}  // namespace amp_regress
