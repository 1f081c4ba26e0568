// diff.html
#include "harness/report/diff_page.h"

#include <fmt/format.h>

#include <filesystem>

#include "harness/io/files.h"
#include "harness/io/input_error.h"
#include "harness/io/names.h"

namespace amp_regress {
namespace {

constexpr std::uint64_t largest_source = 1 << 24;

/// None unless the line is still as the run saw it: the file may be the other run's, or newer.
std::vector<std::string> source_as_traced(const DiffPlace& place) {
  std::error_code ignored;
  if (!place.file.ends_with(".py") || !std::filesystem::is_regular_file(place.file, ignored)) {
    return {};
  }
  try {
    std::string text = read_file(place.file, largest_source);
    if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
    std::vector<std::string> lines = split(text, '\n');
    const bool is_same = place.line >= 1 && place.line <= std::ssize(lines) &&
                         lines[place.line - 1].find(place.code) != std::string::npos;
    if (is_same) return lines;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the traced line is shown alone.
  }
  return {};
}

void add_excerpt(std::string_view run, const DiffPlace& place, Passage& passage) {
  std::string caption = place.file.empty() ? "" : fmt::format("{}:{}", place.file, place.line);
  if (!place.op.empty()) {
    caption += (caption.empty() ? "" : ", ") + place.op;
    if (!place.arguments.empty()) caption += '(' + place.arguments + ')';
    if (!place.module.empty()) caption += " in " + place.module;
  }
  if (caption.empty()) return;
  Excerpt excerpt{.caption = fmt::format("{}: {}", run, caption),
                  .first_line = place.line,
                  .marked_line = place.line};
  if (!place.code.empty()) {
    excerpt.lines = {place.code};
    if (const std::vector<std::string> lines = source_as_traced(place); !lines.empty()) {
      excerpt = excerpt_of(excerpt.caption, lines, place.line);
    }
  }
  passage.excerpts.push_back(std::move(excerpt));
}

PageSection listed(std::string heading, const std::vector<std::string>& items) {
  PageSection section{.heading = std::move(heading)};
  if (!items.empty()) section.passages.push_back({.paragraphs = items});
  return section;
}

RunCurves side_curves(RunCurves::Role role, std::string label, const DiffSide& side) {
  return {.role = role,
          .label = std::move(label),
          .first_step = side.first_step,
          .loss = side.loss,
          .gradient_norm = side.gradient_norm};
}

}  // namespace

RunPage page_of(const RunDiff& diff) {
  const bool is_different = diff.verdict == Relation::different;
  RunPage page{.standing = is_different ? RunPage::Standing::bad : RunPage::Standing::good,
               .verdict = headline_of(diff),
               .facts = {"A is " + diff.a.name, "B is " + diff.b.name},
               .notes = diff.notes,
               .runs = {side_curves(RunCurves::Role::control, "A", diff.a),
                        side_curves(RunCurves::Role::run, "B", diff.b)}};
  if (diff.resumed) {
    page.facts.push_back(fmt::format("{} resumed at A's step {}", diff.resumed->is_b ? 'B' : 'A',
                                     diff.resumed->step));
  }
  if (const auto& first = diff.first_difference) {
    Passage passage{.title = first->text};
    add_excerpt("A", first->a, passage);
    add_excerpt("B", first->b, passage);
    page.sections.push_back({.passages = {passage}});
    page.mark = {is_different ? "first difference" : "first bit that differs", first->step};
    page.module_mark = page.mark->label;
    page.reference = diff.is_of_calls ? "A" : fmt::format("A in step {}", first->step);
    for (const ModuleDistance& one : diff.modules) {
      page.modules.push_back({.module = one.module.empty() ? "(the model)" : one.module,
                              .output_error = one.output,
                              .gradient_error = one.gradient,
                              .is_marked = !one.module.empty() && one.module == first->a.module});
    }
  }
  page.sections.push_back(listed("Changed from A to B", diff.changes));
  page.sections.push_back(listed("Not compared", diff.not_compared));
  return page;
}

}  // namespace amp_regress
