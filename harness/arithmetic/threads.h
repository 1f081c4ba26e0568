#pragma once

#include <cstdint>
#include <functional>

namespace amp_regress {

/// Threads that belong to someone else. A pool of our own would fight LibTorch's for the cores.
struct Threads {
  int (*count)();
  /// Calls `work` `count` times, side by side, and passes on what it throws.
  void (*run)(int count, const std::function<void()>& work);
};

/// Lets the kernels use `threads`, or with null only the calling thread, as they do at first. No
/// sum is ever split between threads, so their number changes no bit.
void lend_threads(const Threads* threads);

/// How many threads are worth waking for this many multiply-adds. Within `share_out` it is 1.
int threads_for(double multiply_adds);

/// Calls `work` once with each index below `count`, in no fixed order.
void share_out(std::int64_t count, int threads, const std::function<void(std::int64_t)>& work);

}  // namespace amp_regress
