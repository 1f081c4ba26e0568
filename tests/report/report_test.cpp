#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "harness/io/input_error.h"
#include "harness/report/baseline.h"
#include "harness/report/html.h"
#include "harness/report/markdown.h"
#include "harness/report/markup.h"
#include "harness/report/output_folder.h"
#include "harness/report/wording.h"
#include "tests/trace/support.h"

namespace amp_regress::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Verdict cell_with(Status status, std::optional<Outcome> expected, std::optional<Outcome> outcome,
                  const std::string& scenario = "demo") {
  return {.name = {.scenario = scenario, .device = "emu_a100", .guard = "none"},
          .status = status,
          .expected = expected,
          .outcome = outcome};
}

Verdict healthy_cell(const std::string& scenario = "demo") {
  Verdict cell = cell_with(Status::pass, Outcome::healthy, Outcome::healthy, scenario);
  cell.trace = healthy_trace();
  return cell;
}

TEST(CellState, FollowsFromStatusExpectationAndOutcome) {
  using enum Outcome;
  EXPECT_EQ(state_of(cell_with(Status::pass, healthy, healthy)), CellState::healthy);
  EXPECT_EQ(state_of(cell_with(Status::pass, stalled, stalled)), CellState::reproduced);
  EXPECT_EQ(state_of(cell_with(Status::pass, {}, stalled)), CellState::not_judged);
  EXPECT_EQ(state_of(cell_with(Status::fail, stalled, healthy)), CellState::no_longer_reproduces);
  EXPECT_EQ(state_of(cell_with(Status::fail, stalled, diverged)), CellState::regression);
  EXPECT_EQ(state_of(cell_with(Status::fail, healthy, healthy)), CellState::regression);
  EXPECT_EQ(state_of(cell_with(Status::skip, {}, {})), CellState::skipped);
}

TEST(Markup, ReplacesWhatXmlCannotHold) {
  EXPECT_EQ(escaped_text(std::string("a\0b\x1b\xff\xef\xbf\xbf é\n", 12)),
            "a\uFFFDb\uFFFD\uFFFD\uFFFD é\n");
  EXPECT_EQ(escaped_attribute("<\"'\n\t&"), "&lt;&#34;&#39;&#10;&#9;&amp;");
}

TEST(Markdown, FitsAJobSummaryWhateverFails) {
  RunReport report{.environment = {{"libc", std::string(1 << 20, '&')}}};
  for (int i = 0; i < 12'000; ++i) {
    report.cells.push_back(healthy_cell(std::string(80, 's') + std::to_string(i)));
    report.cells.back().fail(std::string(i < 60 ? 100'000 : 100, '&'));
  }
  report.baseline = changes_since({}, report);
  const std::string text = markdown_text(report);
  EXPECT_LT(text.size(), 1U << 20U);
  EXPECT_THAT(text, HasSubstr("more, in report.html"));
  EXPECT_THAT(text, HasSubstr("The rest is in report.html"));
}

TEST(Html, StoresASharedTraceOnce) {
  RunReport report;
  for (const char* scenario : {"a", "b"}) {
    Verdict& cell = report.cells.emplace_back(healthy_cell(scenario));
    cell.golden_trace = cell.control_trace = cell.trace;
  }
  const std::string page = html_text(report);
  const std::string losses = "2 1.99 1.98 ";
  ASSERT_THAT(page, HasSubstr(losses));
  EXPECT_EQ(page.find(losses), page.rfind(losses));
}

TEST(Html, HoldsAScenariosOwnMeasure) {
  RunReport report{.cells = {healthy_cell()}};
  report.cells[0].trace->measure = "test error";
  for (StepRecord& step : report.cells[0].trace->steps) step.measure = 0.25;
  EXPECT_THAT(html_text(report), HasSubstr(R"("measure":"test error")"));
  EXPECT_THAT(html_text(report), HasSubstr(R"("measure":"0.25*40")"));
}

TEST(Baseline, TellsOtherNumbersFromAnotherResult) {
  const RunReport before{.cells = {healthy_cell("a"), healthy_cell("b"), healthy_cell("c")}};
  RunReport now = before;
  now.cells[0].trace->steps[3].digest = 77;
  now.cells[1].expected = now.cells[1].outcome = Outcome::stalled;
  const std::vector<CellChange> changes = changes_since(before, now).cells;
  ASSERT_EQ(changes.size(), 2U);
  EXPECT_EQ(changes[0].kind, CellChange::Kind::outcome);
  EXPECT_EQ(changes[0].detail, "healthy -> failure reproduced (stalled)");
  EXPECT_EQ(changes[1].kind, CellChange::Kind::numbers);
}

TEST(Results, AGoldenWithAnotherNormIsNotTakenForTheCellsOwnTrace) {
  Verdict cell = healthy_cell();
  cell.golden_trace = cell.trace;
  EXPECT_FALSE(reference_to(cell.golden_trace, cell)->key);
  cell.golden_trace->steps[2].grad_norm = 6;
  EXPECT_TRUE(reference_to(cell.golden_trace, cell)->key);
}

TEST(Results, BadFieldsAreNamed) {
  const std::string text =
      results_text({.cells = {healthy_cell()}, .shards = {{.shard = {.index = 2, .count = 3}}}});
  const auto expect_refusal = [&](const std::string& from, const std::string& to,
                                  const std::string& message) {
    std::string edited = text;
    edited.replace(edited.find(from), from.size(), to);
    EXPECT_THAT([&] { parse_results(edited, "r.json"); },
                ThrowsMessage<InputError>(HasSubstr(message)));
  };
  expect_refusal(R"("pass")", R"("passed")", "cells[0].status: expected one of pass, fail, skip");
  expect_refusal(R"("index":2)", R"("index":4)", "shards[0].index");
  expect_refusal(R"("seed": null)", R"("seed": -1)", "seed: expected a whole number");
  expect_refusal(R"("golden_trace":null)", R"("golden_trace":"../x")", "16 hex digits");
  expect_refusal("demo/", "../", "not a cell name");
}

TEST(OutputFolder, RefusesNamesThatItCouldNotReadBack) {
  const std::string folder = testing::TempDir() + "refused_names";
  EXPECT_THROW(write_output_folder(folder, {.cells = {healthy_cell("A b")}}), InputError);
  EXPECT_THROW(write_output_folder(folder, {.cells = {healthy_cell(), healthy_cell()}}),
               InputError);
}

}  // namespace
}  // namespace amp_regress::test
