#include <gmock/gmock.h>

#include <filesystem>

#include "harness/io/files.h"
#include "harness/trace/acceptance.h"
#include "harness/trace/checkpoint_file.h"
#include "harness/trace/verdict.h"
#include "tests/trace/support.h"

namespace amp_regress::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Trace of_revision(int revision, double factor_on_loss = 1) {
  Trace trace = healthy_trace();
  trace.numerics_revision = revision;
  for (StepRecord& step : trace.steps) step.loss *= factor_on_loss;
  return trace;
}

class GoldenOfRevision : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(file); }

  void store(int revision) const {
    const Trace trace = of_revision(revision);
    write_file(file, golden_text({.trace = trace, .tolerance = uniform_tolerance(trace, 0.01)}));
  }

  [[nodiscard]] Verdict verdict_in_release(int revision, double factor_on_loss) const {
    Verdict verdict;
    judge_golden(verdict, of_revision(revision, factor_on_loss), file,
                 {.accept_command = "suite accept", .latest_revision = revision});
    return verdict;
  }

  std::filesystem::path file = std::filesystem::path(testing::TempDir()) /
                               testing::UnitTest::GetInstance()->current_test_info()->name();
};

TEST_F(GoldenOfRevision, TheLatestIsHeldToItsBits) {
  store(2);
  EXPECT_EQ(verdict_in_release(2, 1.001).golden, Match::mismatch);
}

TEST_F(GoldenOfRevision, AnOlderIsHeldToItsToleranceAndSaysHowToAcceptAnew) {
  store(1);
  const Verdict verdict = verdict_in_release(2, 1.001);
  EXPECT_EQ(verdict.golden, Match::within_tolerance);
  EXPECT_THAT(verdict.notes, ElementsAre(AllOf(HasSubstr("has numerics revision 1"),
                                               HasSubstr("accept it anew: suite accept"))));
}

TEST_F(GoldenOfRevision, AnOlderThatIsOutOfToleranceFailsWithTheReasonAndTheCommand) {
  store(1);
  const Verdict verdict = verdict_in_release(2, 1.1);
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_THAT(verdict.reasons, testing::Contains(AllOf(HasSubstr("has numerics revision 1"),
                                                       HasSubstr("draws other random numbers"),
                                                       HasSubstr("accept it anew: suite accept"))));
}

TEST_F(GoldenOfRevision, AnOlderWhoseBitsStillMatchNeedsNoNote) {
  store(1);
  EXPECT_EQ(verdict_in_release(2, 1).golden, Match::exact);
  EXPECT_THAT(verdict_in_release(2, 1).notes, IsEmpty());
}

TEST_F(GoldenOfRevision, ALaterAsksForAnUpgrade) {
  store(latest_numerics_revision + 1);
  EXPECT_THAT(verdict_in_release(latest_numerics_revision, 1.001).notes,
              ElementsAre(HasSubstr("upgrade amp_regress")));
}

TEST_F(GoldenOfRevision, AcceptingStoresTheNewRevisionAndKeepsTheTolerance) {
  store(1);
  EXPECT_FALSE(update_for(of_revision(1), true, file));
  const GoldenUpdate update = update_for(of_revision(2), true, file).value_or(GoldenUpdate{});
  EXPECT_THAT(update.changes, ElementsAre("numerics revision 1 -> 2"));
  EXPECT_THAT(update.reruns, IsEmpty());
}

TEST(NumericsRevision, ACheckpointKeepsIt) {
  const std::string bytes = checkpoint_bytes(of_revision(7), {});
  EXPECT_EQ(parse_checkpoint(bytes, "file").trace.numerics_revision, 7);
}

}  // namespace
}  // namespace amp_regress::test
