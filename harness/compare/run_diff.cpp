#include "harness/compare/run_diff.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <map>

#include "harness/io/json_writer.h"
#include "harness/io/printable.h"
#include "harness/io/wrap.h"

namespace amp_regress {
namespace {

constexpr int diff_format_version = 1;

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const DiffPlace& place) {
  return {{"module", text_or_null(place.module)},
          {"op", text_or_null(place.op)},
          {"arguments", text_or_null(place.arguments)},
          {"file", text_or_null(place.file)},
          {"line", place.file.empty() ? Json() : Json(place.line)},
          {"code", text_or_null(place.code)}};
}

Json json_of(const RunDifference& difference) {
  const auto number = [](std::optional<double> x) { return x ? json_number(*x) : Json(); };
  Json json{{"step", difference.step},
            {"phase", text_or_null(difference.phase)},
            {"kind", difference.kind}};
  json.update(json_of(difference.place()));
  json.update({{"text", difference.text},
               {"error", number(difference.error)},
               {"allowed", number(difference.allowed)},
               {"a", json_of(difference.a)},
               {"b", json_of(difference.b)}});
  return json;
}

Json json_of(const DiffSide& side) {
  const auto curve = [](const std::vector<double>& values) {
    Json numbers = Json::array();
    for (const double value : values) numbers.push_back(json_number(value));
    return numbers;
  };
  return {{"name", side.name},
          {"first_step", side.first_step},
          {"loss", curve(side.loss)},
          {"grad_norm", curve(side.gradient_norm)}};
}

std::string lines_on(std::string_view run, const DiffPlace& place) {
  std::vector<std::string> parts;
  if (!place.file.empty()) parts.push_back(fmt::format("{}:{}", place.file, place.line));
  if (!place.op.empty()) {
    parts.push_back(place.op + (place.arguments.empty() ? "" : '(' + place.arguments + ')') +
                    (place.module.empty() ? "" : " in " + place.module));
  }
  if (parts.empty()) return "";
  return fmt::format("  {}: {}\n{}", run, fmt::join(parts, ", "),
                     place.code.empty() ? "" : "       " + place.code + '\n');
}

std::string list_under(std::string_view title, const std::vector<std::string>& items) {
  std::string text = items.empty() ? "" : fmt::format("\n{}\n", title);
  for (const std::string& item : items) text += wrapped(item, 2, 2);
  return text;
}

}  // namespace

std::string_view name_of(Relation relation) {
  constexpr std::array<std::string_view, 3> names{"identical", "rounding", "different"};
  return names.at(static_cast<std::size_t>(relation));
}

std::string headline_of(const RunDiff& diff) {
  if (diff.verdict == Relation::different) {
    const RunDifference& first = *diff.first_difference;
    const std::map<std::string, std::string_view> phases{{"", "in"},
                                                         {"start", "at the start of"},
                                                         {"forward", "in the forward pass of"},
                                                         {"backward", "in the backward pass of"},
                                                         {"update", "in the update of"}};
    const std::string where = first.place().module.empty() ? "" : ", at " + first.place().module;
    if (diff.is_of_calls) {
      return fmt::format("different: the {} are not the same{}",
                         first.phase == "backward" ? "gradients" : "outputs", where);
    }
    const std::string_view when = phases.at(first.phase);
    return fmt::format("different: the runs part {} step {}{}", when, first.step, where);
  }
  const std::string steps = diff.is_of_calls ? "the results"
                                             : fmt::format("{} step{}", diff.compared_steps,
                                                           diff.compared_steps == 1 ? "" : "s");
  return diff.verdict == Relation::identical ? "identical: no bit differs in " + steps
                                             : "rounding: it explains all that differs in " + steps;
}

std::string describe(const RunDiff& diff) {
  std::string text =
      fmt::format("{}\n  A is {}, and B is {}.\n", headline_of(diff), diff.a.name, diff.b.name);
  if (diff.resumed) {
    text += fmt::format("  {} resumed from {}'s step {}.\n", diff.resumed->is_b ? 'B' : 'A',
                        diff.resumed->is_b ? 'A' : 'B',
                        diff.resumed->step - (diff.resumed->is_b ? 0 : diff.b.first_step));
  }
  if (const auto& first = diff.first_difference) {
    text += '\n' + wrapped(first->text, 0) + lines_on("A", first->a) + lines_on("B", first->b);
  }
  return printable(text + list_under("Changed from A to B:", diff.changes) +
                   list_under("Notes:", diff.notes) +
                   list_under("Not compared:", diff.not_compared));
}

std::string diff_json(const RunDiff& diff) {
  Json document = json_document("diff", diff_format_version);
  const std::optional<Resumption>& resumed = diff.resumed;
  document.update(
      {{"verdict", name_of(diff.verdict)},
       {"headline", headline_of(diff)},
       {"first_difference", diff.first_difference ? json_of(*diff.first_difference) : Json()},
       {"compared_steps", diff.compared_steps},
       {"resumed", resumed ? Json{{"run", resumed->is_b ? "b" : "a"},
                                  {"step", resumed->step},
                                  {"not_restored", resumed->not_restored}}
                           : Json()},
       {"changes", diff.changes},
       {"notes", diff.notes},
       {"not_compared", diff.not_compared},
       {"a", json_of(diff.a)},
       {"b", json_of(diff.b)}});
  return diffable_text(document);
}

}  // namespace amp_regress
