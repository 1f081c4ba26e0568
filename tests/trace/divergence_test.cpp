#include "harness/trace/divergence.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace amp_regress {
namespace {

// Ten steps at each loss.
Trace falling(double first, double last) {
  Trace trace;
  for (int step = 0; step < 20; ++step) trace.steps.push_back({.loss = step < 10 ? first : last});
  return trace;
}

struct SoundRuns {
  double first;
  std::function<double(int)> last;
  std::deque<Trace> asked_for;

  LossComparison compare(double value) {
    return compare_losses(falling(first, value), falling(first, last(0)), [this](int seed) {
      return &asked_for.emplace_back(falling(first, last(seed)));
    });
  }
};

TEST(Divergence, ASmallGapNeedsNoFurtherRun) {
  SoundRuns runs{2, [](int) { return 1; }};
  EXPECT_FALSE(runs.compare(1.15).has_diverged);
  EXPECT_TRUE(runs.asked_for.empty());
}

TEST(Divergence, ALossThatScattersAroundZeroMayBeOffByItsNoise) {
  const auto scattered = [](double mean) {
    Trace trace;
    for (int step = 0; step < 20; ++step) {
      trace.steps.push_back({.loss = mean + (step % 2 == 0 ? 0.02 : -0.02)});
    }
    return trace;
  };
  const Trace control = scattered(-0.008);
  const auto sound_run = [&](int) { return &control; };
  EXPECT_FALSE(compare_losses(scattered(-0.005), control, sound_run).has_diverged);
  EXPECT_TRUE(compare_losses(scattered(0.1), control, sound_run).has_diverged);
}

TEST(Divergence, NearZeroARatioMeansNothing) {
  SoundRuns runs{1, [](int) { return 1e-12; }};
  EXPECT_FALSE(runs.compare(1e-5).has_diverged);
  EXPECT_TRUE(runs.compare(0.05).has_diverged);
}

TEST(Divergence, ALossOfZeroIsMeasuredByItsGradient) {
  Trace control = falling(0, 0);
  control.steps[0].grad_norm = 1;
  const auto same = [&](int) { return &control; };
  EXPECT_FALSE(compare_losses(falling(0, 1e-5), control, same).has_diverged);
  EXPECT_TRUE(compare_losses(falling(0, 0.1), control, same).has_diverged);
}

TEST(Divergence, AFineTuneThatLearnsLittleOfWhatFp32DoesHasDiverged) {
  SoundRuns runs{4, [](int seed) { return 3.4 + 0.001 * seed; }};
  const LossComparison losses = runs.compare(3.96);
  EXPECT_TRUE(losses.has_diverged);
  EXPECT_EQ(describe(losses, "loss"),
            "final loss 3.96, in fp32 3.4; 6 sound runs allow a gap of 0.3");
}

TEST(Divergence, SoundRunsThatBreakDownLeaveTheGapThatMatters) {
  const auto none = [](int) -> const Trace* { return nullptr; };
  EXPECT_TRUE(compare_losses(falling(2, 1.5), falling(2, 1), none).has_diverged);
}

TEST(Divergence, OneNoisyRunInAThousandIsAnAlarm) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test is to repeat.
  std::normal_distribution<double> noise(0, 1);
  int alarms = 0;
  int caught = 0;
  for (int trial = 0; trial < 10'000; ++trial) {
    SoundRuns runs{0, [&](int) { return noise(random); }};
    alarms += runs.compare(noise(random)).has_diverged ? 1 : 0;
    caught += runs.compare(15).has_diverged ? 1 : 0;
  }
  EXPECT_LT(alarms, 25);
  EXPECT_GT(caught, 9'900);
}

}  // namespace
}  // namespace amp_regress
