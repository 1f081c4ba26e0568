#include "harness/report/run_page.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <set>

#include "harness/io/names.h"
#include "harness/report/markup.h"
#include "harness/report/page_sources.h"
#include "harness/report/page_text.h"

namespace amp_regress {
namespace {

constexpr int lines_around = 4;

std::string capitalized(std::string text) {
  if (!text.empty()) text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text;
}

/// Words in backquotes become code.
std::string prose_html(const std::string& text) {
  if (std::ranges::count(text, '`') % 2 != 0) return escaped_text(text);
  std::string html;
  bool is_code = false;
  for (const std::string& part : split(text, '`')) {
    html += is_code ? "<code>" + escaped_text(part) + "</code>" : escaped_text(part);
    is_code = !is_code;
  }
  return html;
}

/// The number is an attribute, so that it is not copied with the line.
std::string line_html(std::string_view tag, std::string_view gutter, std::string_view text) {
  return fmt::format("<{0} data-gutter=\"{1}\">{2}\n</{0}>", tag, gutter, escaped_text(text));
}

/// The source that the page has shown so far. Where it comes again, the marked line is enough.
using ShownSource = std::set<std::vector<std::string>>;

std::string excerpt_html(const Excerpt& excerpt, ShownSource& shown) {
  std::string html;
  if (!excerpt.caption.empty()) {
    html = fmt::format("<div class=\"caption\">{}</div>", escaped_text(excerpt.caption));
  }
  if (excerpt.lines.empty()) return html;
  html += "<pre>";
  const bool is_new = shown.insert(excerpt.lines).second;
  int number = excerpt.first_line;
  for (const std::string& line : excerpt.lines) {
    const bool is_marked = number == excerpt.marked_line;
    if (is_new || is_marked) {
      html += line_html(is_marked ? "mark" : "span", std::to_string(number), line);
    }
    ++number;
  }
  return html + "</pre>";
}

/// With every character of the diff, so that a copy of it applies.
std::string patch_html(const std::string& patch) {
  std::vector<std::string> lines = split(patch, '\n');
  if (!lines.empty() && lines.back().empty()) lines.pop_back();
  std::string html = "<pre class=\"patch\">";
  for (const std::string& line : lines) {
    const bool is_header =
        line.starts_with("--- ") || line.starts_with("+++ ") || line.starts_with("@@");
    const char* const tag = is_header               ? "small"
                            : line.starts_with('+') ? "ins"
                            : line.starts_with('-') ? "del"
                                                    : "span";
    html += line_html(tag, "", line);
  }
  return html + "</pre>";
}

std::string passage_html(const Passage& passage, ShownSource& shown) {
  std::string html = "<article>";
  if (!passage.title.empty()) html += fmt::format("<h3>{}</h3>", prose_html(passage.title));
  for (const Excerpt& excerpt : passage.excerpts) html += excerpt_html(excerpt, shown);
  if (!passage.patch.empty()) html += patch_html(passage.patch);
  if (!passage.code.empty()) {
    html += fmt::format("<pre class=\"typed\">{}</pre>", escaped_text(passage.code));
  }
  for (const std::string& text : passage.paragraphs) {
    html += fmt::format("<p>{}</p>", prose_html(text));
  }
  return html + "</article>\n";
}

std::string list_html(std::string_view name, const std::vector<std::string>& items) {
  std::string html;
  for (const std::string& item : items) html += fmt::format("<li>{}</li>", prose_html(item));
  return html.empty() ? "" : fmt::format("<ul class=\"{}\">{}</ul>\n", name, html);
}

Json figure_of(const std::optional<double>& value) {
  return value && std::isfinite(*value) ? Json(static_cast<float>(*value)) : Json();
}

Json plot_data(const RunPage& page) {
  Json data{{"modules", Json::array()},
            {"runs", Json::array()},
            {"reference", page.reference},
            {"moduleMark", page.module_mark}};
  for (const ModuleRow& row : page.modules) {
    data["modules"].push_back({{"name", row.module},
                               {"output", figure_of(row.output_error)},
                               {"gradient", figure_of(row.gradient_error)},
                               {"forward", figure_of(row.forward_bits)},
                               {"backward", figure_of(row.backward_bits)},
                               {"marked", row.is_marked}});
  }
  for (const RunCurves& run : page.runs) {
    data["runs"].push_back(
        {{"name", std::array{"run", "control", "fixed"}.at(static_cast<std::size_t>(run.role))},
         {"label", run.label},
         {"first", run.first_step},
         {"loss", series_text(run.loss)},
         {"norm", series_text(run.gradient_norm)},
         {"scale", series_text(run.loss_scale)},
         {"skipped", series_text(run.skipped)}});
  }
  if (page.mark) data["mark"] = {{"label", page.mark->label}, {"step", page.mark->step}};
  return data;
}

}  // namespace

Excerpt excerpt_of(std::string caption, const std::vector<std::string>& all_lines, int line) {
  Excerpt excerpt{.caption = std::move(caption), .marked_line = line};
  if (line < 1 || line > std::ssize(all_lines)) return excerpt;
  const auto text_of = [&](int number) {
    const std::string& text = all_lines[number - 1];
    return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  };
  int first = std::max(1, line - lines_around);
  int last = std::min(static_cast<int>(all_lines.size()), line + lines_around);
  while (first < line && text_of(first).empty()) ++first;
  while (last > line && text_of(last).empty()) --last;
  std::size_t indent = std::string::npos;
  for (int number = first; number <= last; ++number) {
    indent = std::min(indent, text_of(number).find_first_not_of(" \t"));
  }
  excerpt.first_line = first;
  for (int number = first; number <= last; ++number) {
    excerpt.lines.push_back(text_of(number).erase(0, indent));
  }
  return excerpt;
}

std::string summary_html(const RunPage& page) {
  const auto standing = static_cast<std::size_t>(page.standing);
  std::string html = fmt::format(
      "<div class=\"amp-regress\"><style>\n{}</style>\n<header class=\"{}\">"
      "<span aria-hidden=\"true\">{}</span><h1>{}</h1>{}</header>\n",
      page_summary_style, std::array{"is-good", "is-bad", "is-open"}.at(standing),
      std::array{"✓", "✕", "?"}.at(standing), escaped_text(capitalized(page.verdict)),
      list_html("what-ran", page.facts));
  ShownSource shown;
  for (const PageSection& section : page.sections) {
    if (section.passages.empty()) continue;
    html += "<section>";
    if (!section.heading.empty()) html += fmt::format("<h2>{}</h2>", escaped_text(section.heading));
    for (const Passage& passage : section.passages) html += passage_html(passage, shown);
    html += "</section>\n";
  }
  return html + list_html("notes", page.notes) + "</div>\n";
}

std::string html_text(const RunPage& page) {
  return filled(page_run_html, {{"title", escaped_text(page.verdict)},
                                {"style", page_run_style},
                                {"summary", summary_html(page)},
                                {"data", script_data(plot_data(page))},
                                {"script", page_run_script}});
}

}  // namespace amp_regress
