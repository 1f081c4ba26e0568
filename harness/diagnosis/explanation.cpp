#include "harness/diagnosis/explanation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <span>

#include "harness/diagnosis/judgement.h"
#include "harness/io/names.h"
#include "harness/io/printable.h"
#include "harness/io/program_name.h"
#include "harness/io/wrap.h"

namespace amp_regress {
namespace {

constexpr std::size_t failures_shown = 5;

std::string heading_text(const Explanation& explanation) {
  std::string words = judge(explanation).headline;
  words[0] = static_cast<char>(std::toupper(words[0]));
  return words + '\n';
}

std::string fixes_text(const Explanation& explanation, bool in_detail) {
  if (!explanation.searched_for_fixes) return "";
  const std::vector<Fix>& fixes = explanation.fixes;
  std::string text = fixes.empty() ? "No fix was found.\n" : "Fixes, cheapest first:\n";
  int number = 0;
  for (const Fix& fix : fixes) {
    text += describe(fix, fmt::format("{}. ", ++number));
  }
  if (explanation.upstream) {
    text += "For a report to the library's maintainers:\n" + describe(*explanation.upstream, "");
  }
  if (const auto& tried = explanation.tried_in_vain;
      !tried.empty() && (in_detail || fixes.empty())) {
    const std::size_t shown = in_detail ? tried.size() : std::min(tried.size(), failures_shown);
    text += "These did not help:\n";
    for (const std::string& each : std::span(tried).first(shown))
      text += wrapped("- " + each, 2, 2);
    if (shown < tried.size()) {
      text +=
          fmt::format("  ... and {} more; -v or details() shows them all.\n", tried.size() - shown);
    }
  }
  return text;
}

std::string error_text(const Explanation& explanation) {
  const auto& error = explanation.error;
  if (!error) return "";
  if (error->type.empty()) return explanation.is_command ? error->text + '\n' : "";
  return fmt::format("{}: {}\n{}", error->type, error->text, quoted(error->code));
}

std::string cause_text(const Explanation& explanation, bool in_detail) {
  if (explanation.cause == Cause::none || (!in_detail && explanation.reason_is_finding)) {
    return "";
  }
  return fmt::format("{}  Read more: {} help {}\n", wrapped("Why: " + explanation.reason, 0, 2),
                     program_name(), name_of(explanation.cause));
}

std::string losses_text(const Explanation& explanation) {
  if (!explanation.losses) return "";
  return "Compared with fp32: " + describe(*explanation.losses, explanation.measure) + ".\n";
}

std::string notes_text(const Explanation& explanation) {
  std::string text;
  if (!explanation.unemulated_ops.empty()) {
    text += fmt::format("NOT EMULATED, so not computed as on the GPU: {}\n",
                        fmt::join(explanation.unemulated_ops, ", "));
  }
  if (const auto& fault = explanation.allowed) {
    text += fmt::format("Allowed: {} at {}\n", name_of(fault->kind), describe(fault->site));
  }
  for (const Finding& finding : explanation.allowed_findings) {
    text += fmt::format("Allowed: {} at {}\n", name_of(finding.kind), describe(finding.site));
  }
  std::vector<std::string> gaps = all_not_checked(explanation);
  if (const auto& unseen = explanation.unseen; unseen && judge(explanation).outcome) {
    std::erase(gaps, *unseen);
    gaps.insert(gaps.begin(), *unseen);
  }
  for (const std::string& gap : gaps) text += fmt::format("Not checked: {}\n", gap);
  for (const std::string& note : explanation.notes) text += fmt::format("Note: {}\n", note);
  return text;
}

bool is_clean(const Explanation& explanation) {
  return judge(explanation).status == ExitStatus::healthy;
}

std::vector<std::string> brief_sections(const Explanation& explanation) {
  const auto& fault = explanation.first_fault;
  return {fault ? summarize(*fault) : "",
          describe(explanation.findings),
          explanation.outcome == Outcome::diverged ? losses_text(explanation) : "",
          error_text(explanation),
          cause_text(explanation, false),
          fixes_text(explanation, false),
          is_clean(explanation) ? summarize(explanation.measured) + summarize(explanation.headroom)
                                : "",
          notes_text(explanation)};
}

std::vector<std::string> detailed_sections(const Explanation& explanation) {
  const auto& fault = explanation.first_fault;
  const bool has_broken_down =
      judge(explanation).outcome.value_or(Outcome::healthy) != Outcome::healthy;
  const std::string outcome = fmt::format(
      ", and its outcome is {}", name_of(explanation.error ? Outcome::error : explanation.outcome));
  std::vector<std::string> sections{
      fmt::format("The run is {}{}.\n{}", explanation.id,
                  has_broken_down || is_clean(explanation) ? outcome : "",
                  losses_text(explanation)),
      fault ? "Where: " + describe(*fault) : ""};
  for (const Finding& finding : explanation.findings) sections.push_back(describe(finding));
  sections.push_back(error_text(explanation));
  sections.push_back(cause_text(explanation, true));
  sections.push_back(fixes_text(explanation, true));
  sections.push_back(describe(explanation.measured));
  if (explanation.outcome == Outcome::healthy) {
    sections.push_back("Headroom, in bits below overflow; a dynamic loss scale is divided out\n" +
                       describe(explanation.headroom));
  }
  sections.push_back(notes_text(explanation));
  return sections;
}

}  // namespace

std::vector<std::string> all_not_checked(const Explanation& explanation) {
  std::vector<std::string> gaps = explanation.not_checked;
  gaps.insert(gaps.end(), explanation.measured.gaps.begin(), explanation.measured.gaps.end());
  return gaps;
}

std::string describe_notes(const Explanation& explanation) { return notes_text(explanation); }

std::string summarize(const Explanation& explanation, bool in_detail) {
  std::string text;
  for (const std::string& section :
       in_detail ? detailed_sections(explanation) : brief_sections(explanation)) {
    if (!section.empty()) text += '\n' + section;
  }
  return printable(text);
}

std::string describe(const Explanation& explanation) {
  return heading_text(explanation) + summarize(explanation, false);
}

std::string describe_in_detail(const Explanation& explanation) {
  return heading_text(explanation) + summarize(explanation, true);
}

}  // namespace amp_regress
