#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace amp_regress {

struct Sample {
  std::span<const float> values;
  std::size_t row_length = 1;
};

/// Brings values from tensors to the host. Those on a GPU are gathered there without waiting for
/// it, and the spans for them are only filled by `read`. Use it under PlainOps.
class Readings {
 public:
  /// With `defers_cpu`, the CPU's tensors take the same way as a GPU's.
  explicit Readings(bool defers_cpu) : defers_cpu_(defers_cpu) {}

  [[nodiscard]] bool defers(const at::Tensor& tensor) const {
    return defers_cpu_ || !tensor.is_cpu();
  }

  /// All of a small tensor.
  std::span<const float> all_of(const at::Tensor& tensor);

  /// Of `tensor` broadcast to `sizes`.
  Sample sample_of(const at::Tensor& tensor, at::IntArrayRef sizes);

  /// `read` copies `values` to `room`. Neither may change until then.
  void read_later(const at::Tensor& values, std::span<float> room);

  /// One transfer from each device that has values waiting.
  void read();

  /// Ends the life of all spans.
  void clear();

  [[nodiscard]] std::int64_t transfers() const { return transfers_; }

 private:
  std::span<const float> later(const at::Tensor& values);

  bool defers_cpu_;
  std::deque<std::vector<float>> values_;
  std::vector<std::pair<at::Tensor, std::span<float>>> waiting_;
  /// On the device, by its number and the sizes.
  std::map<std::vector<std::int64_t>, std::pair<at::Tensor, std::size_t>> places_;
  std::int64_t transfers_ = 0;
};

/// Dense, and of a floating-point, integer or boolean type.
bool can_be_sampled(const at::Tensor& tensor);

}  // namespace amp_regress
