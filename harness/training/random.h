#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace amp_regress {

/// A cell's one source of randomness. It draws on the host, and with none of LibTorch's
/// generators, so that every device and every LibTorch version sees the same numbers. A copy
/// replays the same draws.
class Random {
 public:
  explicit Random(std::uint64_t seed);

  /// fp32 tensors on the CPU.
  at::Tensor uniform(at::IntArrayRef sizes, double low = 0, double high = 1);
  at::Tensor normal(at::IntArrayRef sizes, double mean = 0, double deviation = 1);
  /// 1 with the given probability, else 0.
  at::Tensor bernoulli(at::IntArrayRef sizes, double probability);
  /// int64 values from 0 to `bound` - 1.
  at::Tensor integers(at::IntArrayRef sizes, std::int64_t bound);

  [[nodiscard]] std::uint64_t state() const { return state_; }
  void set_state(std::uint64_t state) { state_ = state; }

 private:
  std::uint64_t next();
  double next_unit();

  std::uint64_t state_;
};

}  // namespace amp_regress
