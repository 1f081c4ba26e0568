#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "harness/io/input_error.h"
#include "harness/trace/comparison.h"
#include "harness/trace/golden.h"
#include "harness/trace/outcome.h"
#include "harness/trace/trace_file.h"
#include "tests/trace/support.h"

namespace amp_regress::test {
namespace {

using testing::HasSubstr;

Trace measured(double value) {
  Trace trace = healthy_trace();
  trace.measure = "evaluation loss";
  for (StepRecord& step : trace.steps) step.measure = value;
  return trace;
}

TEST(Measure, TakesThePlaceOfTheLossInJudgingDivergence) {
  const Trace control = measured(1);
  Trace trace = measured(1.19);
  trace.steps.back().loss = 100;
  EXPECT_EQ(outcome_of(trace, &control), Outcome::healthy);
  EXPECT_EQ(outcome_of(measured(1.21), &control), Outcome::diverged);
  EXPECT_EQ(outcome_of(measured(NAN), &control), Outcome::diverged);
  EXPECT_EQ(outcome_of(measured(HUGE_VAL), nullptr), Outcome::diverged);
}

TEST(Measure, AControlOfZeroAllowsOnlyZero) {
  const Trace control = measured(0);
  Trace trace = control;
  EXPECT_EQ(outcome_of(trace, &control), Outcome::healthy);
  trace.steps.back().measure = 1;
  EXPECT_EQ(outcome_of(trace, &control), Outcome::diverged);
}

TEST(Measure, ExcusesANonFiniteLossOnlyWhileTheScalerSkipsAndCanBackOff) {
  const auto ending_in_nan = [](Trace trace, bool skipped, double scale) {
    trace.steps.back().loss = NAN;
    trace.steps.back().skipped = skipped;
    trace.steps.back().loss_scale = scale;
    EXPECT_EQ(has_ended(trace), first_bad_loss_step(trace).has_value());
    return outcome_of(trace, nullptr);
  };
  EXPECT_EQ(ending_in_nan(measured(1), true, 2), Outcome::healthy);
  EXPECT_EQ(ending_in_nan(measured(1), true, 1), Outcome::nonfinite_loss);
  EXPECT_EQ(ending_in_nan(measured(1), false, 2), Outcome::nonfinite_loss);
  EXPECT_EQ(ending_in_nan(healthy_trace(), true, 2), Outcome::nonfinite_loss);
}

TEST(Measure, IsHeldToItsGolden) {
  const Trace trace = measured(1);
  const Golden golden = parse_golden(
      golden_text(
          {.trace = trace, .tolerance = measure_tolerance(trace, std::vector{measured(1.001)})}),
      "file");
  EXPECT_FALSE(first_difference(trace, golden.trace));
  EXPECT_FALSE(first_difference(measured(1.002), golden.trace, golden.tolerance));
  Trace moved = trace;
  moved.steps[7].measure = 1.1;
  EXPECT_NE(digest_of(moved), digest_of(trace));
  EXPECT_EQ(first_difference(moved, golden.trace, golden.tolerance).value().quantity,
            "evaluation loss at step 7");
  EXPECT_EQ(describe(first_difference(healthy_trace(), golden.trace).value(), "golden"),
            "the measure is loss, golden has evaluation loss");
}

TEST(Measure, AFileMustHaveItInEveryStep) {
  Trace trace = measured(NAN);
  EXPECT_FALSE(first_difference(parse_trace(trace_text(trace), "file"), trace));
  trace.steps[3].measure.reset();
  EXPECT_THAT([&] { parse_trace(trace_text(trace), "file"); },
              testing::ThrowsMessage<InputError>(HasSubstr("steps[3]")));
}

}  // namespace
}  // namespace amp_regress::test
