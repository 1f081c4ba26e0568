#include "harness/trace/comparison.h"

#include <gmock/gmock.h>

#include <cmath>

#include "tests/trace/support.h"

namespace amp_regress::test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

std::string exactly(const Trace& actual, const Trace& golden) {
  const auto difference = first_difference(actual, golden);
  return difference ? describe(*difference, "golden") : "same";
}

std::string tolerantly(const Trace& actual, const Trace& golden, const std::vector<Trace>& reruns) {
  const auto difference = first_difference(actual, golden, measure_tolerance(golden, reruns));
  return difference ? describe(*difference, "golden") : "same";
}

Trace with_loss(Trace trace, int step, double factor) {
  trace.steps[step].loss *= factor;
  return trace;
}

Trace ending_in_nan(int step) { return with_loss(healthy_trace(step + 1), step, NAN); }

TEST(ExactComparison, NamesTheFirstStepQuantityAndModule) {
  const Trace golden = healthy_trace();
  Trace trace = golden;
  EXPECT_EQ(exactly(trace, golden), "same");
  trace.state_digest = 1;
  EXPECT_THAT(exactly(trace, golden), StartsWith("the final state's digest"));
  trace.steps[30].digest = 0;
  EXPECT_THAT(exactly(trace, golden), StartsWith("the gradients' digest at step 30"));
  trace.steps[20].grad_norm = 6;
  trace.steps[20].module_norms = {3.1, 5};
  EXPECT_EQ(
      exactly(trace, golden),
      "gradient norm at step 20 is 6, golden has 5; the gradient norm of head moved most, from "
      "4 to 5; steps 0-19 match exactly");
  trace.steps[10].loss_scale = 65536;
  EXPECT_EQ(exactly(trace, golden),
            "loss scale at step 10 is 65536, golden has 1024; steps 0-9 match exactly");
}

TEST(TolerantComparison, TheBoundFollowsTheRerunsStepByStep) {
  const Trace golden = healthy_trace();
  const std::vector reruns{with_loss(golden, 2, 1.00001), with_loss(golden, 35, 1.01)};
  EXPECT_EQ(tolerantly(with_loss(golden, 36, 1.03), golden, reruns), "same");
  EXPECT_THAT(tolerantly(with_loss(golden, 36, 1.1), golden, reruns),
              StartsWith("loss at step 36"));
  EXPECT_EQ(tolerantly(with_loss(golden, 3, 1.00003), golden, reruns), "same");
  EXPECT_THAT(tolerantly(with_loss(golden, 3, 1.001), golden, reruns),
              HasSubstr("tolerance 6e-05"));
}

TEST(TolerantComparison, NonFiniteValuesAreComparedFirstAndByKind) {
  const Trace golden = with_skip(healthy_trace(), 5, INFINITY);
  EXPECT_EQ(tolerantly(golden, golden, {golden}), "same");
  const Trace other_kind = with_loss(with_skip(healthy_trace(), 5, NAN), 5, 2);
  EXPECT_THAT(tolerantly(other_kind, golden, {golden}),
              StartsWith("gradient norm at step 5 is nan, golden has inf"));
}

TEST(TolerantComparison, SkipsAndScaleMayMoveOnlyAsFarAsInTheReruns) {
  const auto skipping_at = [](int step) { return with_skip(healthy_trace(), step, INFINITY); };
  const Trace golden = skipping_at(20);
  EXPECT_THAT(tolerantly(skipping_at(21), golden, {golden}), HasSubstr("at step 20"));
  EXPECT_EQ(tolerantly(skipping_at(22), golden, {skipping_at(21)}), "same");
  EXPECT_THAT(tolerantly(skipping_at(5), golden, {skipping_at(21)}), HasSubstr("at step 5"));
  EXPECT_THAT(tolerantly(healthy_trace(), golden, {skipping_at(21)}),
              StartsWith("the count of skipped steps at step 31 is 0, golden has 1"));
}

TEST(TolerantComparison, TheFirstBadStepMayMoveOnlyAsFarAsInTheReruns) {
  const Trace golden = ending_in_nan(20);
  EXPECT_NE(tolerantly(ending_in_nan(21), golden, {golden}), "same");
  const std::vector reruns{ending_in_nan(22)};
  for (const int step : {18, 21, 24})
    EXPECT_EQ(tolerantly(ending_in_nan(step), golden, reruns), "same");
  for (const int step : {17, 25})
    EXPECT_NE(tolerantly(ending_in_nan(step), golden, reruns), "same");
  EXPECT_NE(tolerantly(healthy_trace(), golden, reruns), "same");
}

TEST(TolerantComparison, AShorterLongerOrThrowingTraceFails) {
  const Trace golden = healthy_trace();
  for (const int steps : {0, 39, 41}) {
    EXPECT_THAT(tolerantly(healthy_trace(steps), golden, {golden}),
                StartsWith("the number of steps"));
  }
  Trace thrown = golden;
  thrown.error = "out of memory";
  EXPECT_THAT(tolerantly(thrown, golden, {golden}), HasSubstr("out of memory"));
}

TEST(TolerantComparison, AChaoticStretchIsHeldToItsEvents) {
  const Trace golden = healthy_trace();
  const std::vector reruns{with_loss(golden, 38, 1.5)};
  EXPECT_THAT(chaotic_steps(golden, measure_tolerance(golden, reruns)),
              testing::ElementsAre(38, 39));
  EXPECT_EQ(tolerantly(with_loss(golden, 39, 50), golden, reruns), "same");
  EXPECT_THAT(tolerantly(with_loss(golden, 39, NAN), golden, reruns),
              StartsWith("the first bad loss step is 39"));
}

}  // namespace
}  // namespace amp_regress::test
