#include "harness/suite/scenario.h"

#include <gmock/gmock.h>

#include "harness/suite/cells.h"

namespace amp_regress::test {
namespace {

using namespace scenario_terms;
using testing::HasSubstr;

TEST(Scenario, AnExpectedErrorIsHeldToItsMessage) {
  Scenario scenario{.expect = [](const Cell&) { return error; }, .expected_error = "unscale"};
  const Cell cell{.scenario = &scenario};
  EXPECT_EQ(departure_from_report(cell, {.error = "cannot unscale these"}), "");
  EXPECT_EQ(departure_from_report(cell, {.error = "out of memory"}),
            "expected an error that says \"unscale\", got: out of memory");
  scenario.expected_error.clear();
  EXPECT_THAT(departure_from_report(cell, {.error = "any"}), HasSubstr("has no expected_error"));
}

TEST(Scenario, Tf32IsCrossedInFullOnlyWhereItIsTheNarrowestPrecision) {
  Scenario scenario{.precisions = {fp32, tf32}, .guards = {none, {.name = "fix"}}};
  const Gpu gpu = emulated_gpu(profiles().front());
  EXPECT_EQ(cells_of(scenario, gpu).size(), 4 + 4);
  scenario.precisions.push_back(bf16);
  EXPECT_EQ(cells_of(scenario, gpu).size(), 4 + 1 + 4);
}

}  // namespace
}  // namespace amp_regress::test
