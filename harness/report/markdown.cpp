// Free text goes in <pre> blocks, where Markdown makes no links, mentions or emphasis of it. All
// else is fixed words and plain names.
#include "harness/report/markdown.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "harness/report/markup.h"
#include "harness/report/wording.h"

namespace amp_regress {
namespace {

// GitHub drops a summary of over 1 MiB. Escaping makes a text at most five times as long.
constexpr std::size_t block_limit = 16'000;
constexpr std::size_t section_limit = 200'000;
constexpr std::size_t most_failures = 50;
constexpr std::size_t most_changes = 15;

using StateCounts = std::map<CellState, int>;

std::string block(const std::string& text) {
  return fmt::format("<pre>\n{}{}</pre>\n\n", escaped_text(text.substr(0, block_limit)),
                     text.size() > block_limit ? "\n(cut short: report.html has all of it)\n" : "");
}

std::string problems_section(const RunReport& report) {
  std::string text;
  for (const Problem& problem : problems_of(report)) text += problem.message + '\n';
  return text.empty() ? "" : "### Problems\n\n" + block(text);
}

std::string failures_section(const RunReport& report) {
  std::string text;
  std::size_t shown = 0;
  std::size_t left_out = 0;
  for (const Verdict& cell : report.cells) {
    if (cell.status != Status::fail) continue;
    if (shown == most_failures || text.size() > section_limit) {
      ++left_out;
      continue;
    }
    ++shown;
    const StateWords& words = words_for(state_of(cell));
    text += fmt::format("{} **{}** `{}` ({})\n\n", words.mark, words.label, cell.name.id(),
                        cell.emulated ? "emulated" : "real GPU");
    text += block(failure_text(cell) +
                  (cell.command.empty() ? "" : "  run again:    " + cell.command + '\n'));
  }
  if (left_out > 0) text += fmt::format("And {} more, in report.html.\n\n", left_out);
  return text.empty() ? "" : "### Failures\n\n" + text;
}

std::string entry_text(const StateCounts& counts) {
  std::vector<std::string> parts;
  for (const auto& [state, count] : counts) {
    const std::string_view stress = state <= CellState::no_longer_reproduces ? "**" : "";
    parts.push_back(fmt::format("{0}{1}&nbsp;{2}{0}", stress, words_for(state).mark, count));
  }
  return fmt::to_string(fmt::join(parts, " "));
}

std::string matrix_section(const RunReport& report) {
  if (report.cells.empty()) return "There are no cells.\n\n";
  std::map<std::string, std::map<std::string, StateCounts>> scenarios;
  StateCounts totals;
  for (const Verdict& cell : report.cells) {
    ++scenarios[cell.name.scenario][cell.name.device][state_of(cell)];
    ++totals[state_of(cell)];
  }
  const std::vector<DeviceColumn> devices = devices_of(report);
  std::string text = "| Scenario |";
  std::string rule = "| --- |";
  for (const DeviceColumn& device : devices) {
    text += fmt::format(" `{}`<br>{} |", device.name, device.emulated ? "emulated" : "real GPU");
    rule += " --- |";
  }
  text += '\n' + rule + '\n';
  for (auto& [scenario, counts] : scenarios) {
    if (text.size() > section_limit) break;
    text += fmt::format("| `{}` |", scenario);
    for (const DeviceColumn& device : devices)
      text += fmt::format(" {} |", entry_text(counts[device.name]));
    text += '\n';
  }
  if (text.size() > section_limit) {
    text = text.substr(0, text.rfind('\n', section_limit) + 1) + "\nThe rest is in report.html.\n";
  }
  std::vector<std::string> legend;
  for (const auto& [state, count] : totals) {
    legend.push_back(
        fmt::format("{} {}: {}", words_for(state).mark, words_for(state).label, count));
  }
  return fmt::format("### Cells by scenario and GPU\n\n{}\n{}\n\n", text, fmt::join(legend, " · "));
}

std::string environment_section(const RunReport& report) {
  std::string text = shard_text(report);
  if (!text.empty()) text += '\n';
  for (const auto& [key, value] : report.environment) text += fmt::format("{}: {}\n", key, value);
  return fmt::format("<details><summary>Environment</summary>\n\n{}</details>\n", block(text));
}

}  // namespace

std::string markdown_text(const RunReport& report) {
  std::string text =
      fmt::format("## amp_regress: {}\n\n{}; {}.\n\n", has_passed(report) ? "✓ passed" : "✕ failed",
                  counts_text(report), judging_text(report));
  if (report.baseline) {
    text += "### Since the baseline\n\n" + block(changes_text(*report.baseline, most_changes));
  }
  return text + problems_section(report) + failures_section(report) + matrix_section(report) +
         environment_section(report);
}

}  // namespace amp_regress
