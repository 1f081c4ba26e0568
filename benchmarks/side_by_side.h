#pragma once

#include <benchmark/benchmark.h>

#include <functional>

namespace amp_regress {

/// Prepares one run of some work, and returns the seconds that the work itself took.
using TimedWork = std::function<double()>;

/// This thread's CPU time for `work`.
double seconds_for(const std::function<void()>& work);

/// Runs the two in turns, so that a busy machine slows both alike, and reports the best time of
/// each and their ratio. With `multiply_adds`, it reports the speed too.
void compare(benchmark::State& state, const TimedWork& ours, const TimedWork& baseline,
             double multiply_adds = 0);

}  // namespace amp_regress
