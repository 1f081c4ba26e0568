#include "harness/report/run_diff_files.h"

#include <fmt/format.h>

#include "harness/io/files.h"
#include "harness/report/diff_page.h"
#include "harness/report/markup.h"

namespace amp_regress {

void write_diff_files(const std::filesystem::path& folder, const RunDiff& diff) {
  write_file(folder / "diff.json", diff_json(diff));
  write_file(folder / "diff.html", html_text(page_of(diff)));
}

void write_golden_junit(const std::filesystem::path& folder, const RunDiff& diff) {
  const bool fails = diff.fails(/*is_tolerant=*/true);
  const std::string text = escaped_text(describe(diff));
  std::string place;
  if (fails && !diff.first_difference->place().file.empty()) {
    const DiffPlace& first = diff.first_difference->place();
    place = fmt::format(R"( file="{}" line="{}")", escaped_attribute(first.file), first.line);
  }
  const std::string body = fails ? fmt::format(R"(<failure message="{}">{}</failure>)",
                                               escaped_attribute(headline_of(diff)), text)
                                 : fmt::format("<system-out>{}</system-out>", text);
  write_file(folder / "junit.xml",
             fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="1" failures="{0}" errors="0">
 <testsuite name="amp_regress.golden" tests="1" failures="{0}" errors="0" skipped="0">
  <testcase classname="amp_regress.golden" name="{1}"{2}>{3}</testcase>
 </testsuite>
</testsuites>
)",
                         fails ? 1 : 0, escaped_attribute(diff.a.name), place, body));
}

}  // namespace amp_regress
