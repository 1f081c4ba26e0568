#include "harness/report/junit.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "harness/report/markup.h"
#include "harness/report/wording.h"

namespace amp_regress {
namespace {

// No scenario can have this name.
constexpr std::string_view problem_suite = "amp_regress.report";

struct Suite {
  int tests = 0;
  int failures = 0;
  int errors = 0;
  int skipped = 0;
  std::string cases;
};

std::string count_attributes(const Suite& suite) {
  return fmt::format(R"(tests="{}" failures="{}" errors="{}" skipped="{}")", suite.tests,
                     suite.failures, suite.errors, suite.skipped);
}

std::string properties_element(const Properties& properties, int indent) {
  std::string text = fmt::format("{:{}}<properties>\n", "", indent);
  for (const auto& [name, value] : properties) {
    if (value.empty()) continue;
    text += fmt::format("{:{}}<property name=\"{}\" value=\"{}\"/>\n", "", indent + 2,
                        escaped_attribute(name), escaped_attribute(value));
  }
  return text + fmt::format("{:{}}</properties>\n", "", indent);
}

// Tools show a case's output, and most drop its properties.
std::string output_of(const RunReport& report, const Verdict& cell) {
  std::vector<std::string> lines{fmt::format("{} ({})", words_for(state_of(cell)).label,
                                             cell.emulated ? "emulated" : "real GPU")};
  if (cell.outcome) lines.push_back(fmt::format("outcome: {}", name_of(*cell.outcome)));
  for (const std::string& remark : remarks_on(report, cell)) lines.push_back(remark);
  if (!cell.command.empty()) lines.push_back("rerun: " + cell.command);
  return fmt::to_string(fmt::join(lines, "\n"));
}

void add_case(Suite& suite, const RunReport& report, const Verdict& cell) {
  ++suite.tests;
  suite.cases +=
      fmt::format("    <testcase classname=\"{}\" name=\"{}\">\n",
                  escaped_attribute(cell.name.scenario), escaped_attribute(cell.name.id()));
  const std::string reason = escaped_attribute(cell.reasons.empty() ? "" : cell.reasons[0]);
  if (cell.status == Status::fail) {
    ++suite.failures;
    suite.cases +=
        fmt::format("      <failure type=\"{}\" message=\"{}\">{}</failure>\n",
                    words_for(state_of(cell)).name, reason, escaped_text(failure_text(cell)));
  } else if (cell.status == Status::skip) {
    ++suite.skipped;
    suite.cases += fmt::format("      <skipped message=\"{}\"/>\n", reason);
  } else if (state_of(cell) == CellState::not_judged) {
    ++suite.skipped;
    suite.cases += "      <skipped message=\"not healthy, and not judged\"/>\n";
  }
  suite.cases += fmt::format("      <system-out>{}</system-out>\n    </testcase>\n",
                             escaped_text(output_of(report, cell)));
}

void add_case(Suite& suite, const Problem& problem) {
  ++suite.tests;
  ++suite.errors;
  suite.cases += fmt::format(
      "    <testcase classname=\"{0}\" name=\"{1} {2}\">\n"
      "      <error type=\"{1}\" message=\"{3}\">{4}</error>\n"
      "    </testcase>\n",
      problem_suite, name_of(problem.kind), suite.tests, escaped_attribute(problem.message),
      escaped_text(problem.message));
}

}  // namespace

std::string junit_text(const RunReport& report) {
  std::map<std::string, Suite> suites;
  for (const Verdict& cell : report.cells) add_case(suites[cell.name.scenario], report, cell);
  for (const Problem& problem : problems_of(report)) {
    add_case(suites[std::string(problem_suite)], problem);
  }

  Suite all;
  for (const auto& [name, suite] : suites) {
    all.tests += suite.tests;
    all.failures += suite.failures;
    all.errors += suite.errors;
    all.skipped += suite.skipped;
    Properties properties = report.environment;
    if (report.seed) properties["seed"] = std::to_string(*report.seed);
    if (report.sources.contains(name)) properties["source"] = report.sources.at(name);
    all.cases +=
        fmt::format("  <testsuite name=\"{}\" {}>\n{}{}  </testsuite>\n", escaped_attribute(name),
                    count_attributes(suite), properties_element(properties, 4), suite.cases);
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
      "<testsuites name=\"amp_regress\" {} time=\"{:.3f}\">\n{}</testsuites>\n",
      count_attributes(all), report.seconds, all.cases);
}

}  // namespace amp_regress
