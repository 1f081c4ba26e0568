// report.html of an explanation. Its words are those of the terminal.
#include "harness/diagnosis/explanation_page.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <list>
#include <map>
#include <span>

#include "harness/diagnosis/judgement.h"
#include "harness/io/names.h"

namespace amp_regress {
namespace {

std::vector<Excerpt> excerpts_of(const CallSite& code, const LinesOf& lines_of) {
  std::vector<Excerpt> excerpts;
  for (const auto& [lead, source] : {std::pair{"", code.source}, {"called from ", code.caller}}) {
    if (source.file.empty()) continue;
    excerpts.push_back(excerpt_of(lead + describe(source), lines_of(source.file), source.line));
  }
  return excerpts;
}

/// From the terminal's text, whose first line is the title. Excerpts replace the code in it.
Passage passage_at(const CallSite& code, const std::string& text, const LinesOf& lines_of) {
  const std::vector<std::string> lines = split(text, '\n');
  Passage passage{.title = lines[0], .excerpts = excerpts_of(code, lines_of)};
  if (!code.source.file.empty()) passage.excerpts[0].caption.clear();  // The title has the place.
  for (const std::string& line : std::span(lines).subspan(1)) {
    if (line.size() > 2 && !line.starts_with("    ") && !line.starts_with("  called from ")) {
      passage.paragraphs.push_back(line.substr(line.starts_with("  ") ? 2 : 0));
    }
  }
  return passage;
}

std::vector<Passage> what_was_found(const Explanation& explanation, const LinesOf& lines_of) {
  std::vector<Passage> passages;
  if (const auto& fault = explanation.first_fault) {
    passages.push_back(passage_at(fault->site.code, summarize(*fault), lines_of));
  }
  for (const Finding& finding : explanation.findings) {
    passages.push_back(passage_at(finding.site.code, describe(finding), lines_of));
  }
  if (const auto& error = explanation.error) {
    passages.push_back({.title = error->type.empty() ? "Error" : error->type,
                        .excerpts = excerpts_of(error->code, lines_of),
                        .paragraphs = {error->text}});
  }
  return passages;
}

Passage passage_of(const Fix& fix, const std::string& lead) {
  Passage passage{.title = lead + fix.change, .paragraphs = {evidence_for(fix)}};
  passage.code = fix.command.empty() ? fix.pytorch : fix.command;
  passage.patch = fix.patch;
  return passage;
}

std::vector<Passage> fixes_of(const Explanation& explanation) {
  std::vector<Passage> passages;
  for (const Fix& fix : explanation.fixes) {
    const std::string number = fmt::format("{}. ", passages.size() + 1);
    passages.push_back(passage_of(fix, explanation.fixes.size() > 1 ? number : ""));
  }
  if (explanation.searched_for_fixes && passages.empty()) {
    passages.push_back({.title = "No fix was found. These did not help:",
                        .paragraphs = explanation.tried_in_vain});
    if (explanation.tried_in_vain.empty()) passages[0].title = "No fix was found.";
  }
  if (const auto& fix = explanation.upstream) {
    passages.push_back(passage_of(*fix, "For the library's maintainers: "));
  }
  return passages;
}

std::vector<std::string> lines_in(const std::string& text) {
  std::vector<std::string> lines = split(text, '\n');
  std::erase(lines, "");
  return lines;
}

/// The shadow knows in which order modules compute. One that it has not seen follows its
/// predecessor in the list that names it.
class ModuleRows {
 public:
  void start_list() { next_ = rows_.begin(); }

  ModuleRow& operator[](const std::string& path) {
    auto [found, is_new] = places_.try_emplace(path);
    if (is_new) {
      found->second = rows_.insert(next_, {.module = path.empty() ? "(outside any module)" : path});
    }
    next_ = std::next(found->second);
    return *found->second;
  }

  void move_to_end() { next_ = rows_.end(); }
  /// Where a module belongs whose values were never finite.
  void move_past_last_output() {
    const auto has_output = [](const ModuleRow& row) { return row.output_error.has_value(); };
    next_ = std::ranges::find_if(rows_.rbegin(), rows_.rend(), has_output).base();
  }
  [[nodiscard]] std::vector<ModuleRow> all() const { return {rows_.begin(), rows_.end()}; }

 private:
  std::list<ModuleRow> rows_;
  std::list<ModuleRow>::iterator next_ = rows_.end();
  std::map<std::string, std::list<ModuleRow>::iterator> places_;
};

std::vector<ModuleRow> module_rows(const Explanation& explanation) {
  ModuleRows rows;
  for (const ModuleOutput& one : explanation.measured.outputs) {
    rows[one.module].output_error = one.error;
  }
  // Beside fp16, the hundred bits that other formats have to spare would flatten the plot.
  const auto& margins = explanation.headroom.by_module;
  const auto is_fp16 = [](const ModuleMargin& one) { return one.is_fp16; };
  const bool has_fp16 = std::ranges::any_of(margins, is_fp16);
  rows.start_list();
  for (const ModuleMargin& one : margins) {
    if (has_fp16 && !one.is_fp16) continue;
    (one.is_backward ? rows[one.module].backward_bits : rows[one.module].forward_bits) = one.bits;
  }
  for (const ModuleError& one : explanation.measured.modules) {
    rows.move_to_end();
    rows[one.module].gradient_error = one.gradient_error;
  }
  const auto mark = [&](const Site& site) {
    rows.move_past_last_output();
    if (site.phase != Phase::update) rows[site.path()].is_marked = true;
  };
  if (const auto& fault = explanation.first_fault) {
    mark(fault->site);
    // The margins only know of results that fitted.
    if (fault->kind == FaultKind::overflow && fault->site.phase != Phase::update) {
      ModuleRow& row = rows[fault->site.path()];
      (fault->site.phase == Phase::backward ? row.backward_bits : row.forward_bits) =
          std::log2(fault->limit / std::abs(fault->reference.value_or(fault->limit)));
    }
  }
  for (const Finding& finding : explanation.findings) mark(finding.site);
  return rows.all();
}

RunCurves run_curves(const std::vector<StepRecord>& steps, RunCurves curves) {
  for (const StepRecord& step : steps) {
    curves.loss.push_back(step.loss);
    curves.gradient_norm.push_back(step.grad_norm);
    curves.skipped.push_back(step.skipped ? 1 : 0);
    if (curves.role == RunCurves::Role::run) curves.loss_scale.push_back(step.loss_scale);
  }
  return curves;
}

std::vector<RunCurves> runs_of(const Explanation& explanation) {
  std::vector<RunCurves> runs;
  const auto add = [&](RunCurves::Role role, const char* label, const auto& steps) {
    if (steps.empty()) return;
    runs.push_back(
        run_curves(steps, {.role = role, .label = label, .first_step = explanation.first_step}));
  };
  if (!explanation.is_training || explanation.own_steps.empty()) return runs;
  add(RunCurves::Role::run, "this run", explanation.own_steps);
  add(RunCurves::Role::control, "fp32", explanation.control_steps);
  if (const auto& fixes = explanation.fixes; !fixes.empty()) {
    add(RunCurves::Role::fixed, fixes.size() == 1 ? "with the fix" : "with fix 1", fixes[0].steps);
  }
  return runs;
}

}  // namespace

RunPage page_of(const Explanation& explanation, const LinesOf& lines_of) {
  const Judgement judgement = judge(explanation);
  using enum RunPage::Standing;
  // An interrupted run may have failed all the same.
  const bool has_failed = judgement.status == ExitStatus::failed || explanation.first_fault ||
                          !explanation.findings.empty();
  RunPage page{.standing = has_failed                                ? bad
                           : judgement.status == ExitStatus::healthy ? good
                                                                     : open,
               .verdict = judgement.verdict,
               .notes = lines_in(describe_notes(explanation)),
               .modules = module_rows(explanation),
               .runs = runs_of(explanation)};

  // The headline goes on with "(what was run)" or ": why it was not judged".
  std::string rest = judgement.headline.substr(judgement.verdict.size());
  if (rest.starts_with(" (")) rest.pop_back();
  page.facts = {rest.substr(rest.find_first_not_of(" (:"))};

  std::vector<Passage> cause;
  if (explanation.cause != Cause::none && !explanation.reason_is_finding) {
    cause.push_back({.paragraphs = {explanation.reason}});
  }
  Passage figures{.paragraphs =
                      lines_in(summarize(explanation.measured) + summarize(explanation.headroom))};
  if (explanation.first_fault) figures.paragraphs.clear();  // They leave out what was not finite.
  if (explanation.losses) {
    figures.paragraphs.push_back(
        fmt::format("Compared with fp32: {}.", describe(*explanation.losses, explanation.measure)));
  }
  page.sections = {{.passages = what_was_found(explanation, lines_of)},
                   {.heading = "Why", .passages = cause},
                   {.heading = explanation.fixes.size() > 1 ? "Fixes, cheapest first" : "Fix",
                    .passages = fixes_of(explanation)}};
  if (!figures.paragraphs.empty()) page.sections.push_back({"Measured", {figures}});
  if (explanation.first_fault) page.mark = {"first fault", explanation.first_fault->site.step};
  return page;
}

}  // namespace amp_regress
