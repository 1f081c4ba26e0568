#include "benchmarks/side_by_side.h"

#include <algorithm>
#include <ctime>

namespace amp_regress {

double seconds_for(const std::function<void()>& work) {
  const auto now = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  const double start = now();
  work();
  return now() - start;
}

void compare(benchmark::State& state, const TimedWork& ours, const TimedWork& baseline,
             double multiply_adds) {
  double best = ours();
  double best_baseline = baseline();
  while (state.KeepRunning()) {
    const double seconds = ours();
    state.SetIterationTime(seconds);
    best = std::min(best, seconds);
    best_baseline = std::min(best_baseline, baseline());
  }
  state.counters["best_ms"] = 1e3 * best;
  state.counters["baseline_ms"] = 1e3 * best_baseline;
  state.counters["ratio"] = best / best_baseline;
  if (multiply_adds > 0) state.counters["GMAC/s"] = 1e-9 * multiply_adds / best;
}

}  // namespace amp_regress
